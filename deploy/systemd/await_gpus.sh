#!/bin/sh
# yoke-await-gpus CONFIG [SECONDS [ROOT]] waits for NVIDIA's driver and /dev/nvidia-uvm, unless the
# machine has no card or CONFIG asks for the CPU. The units run it as root: CUDA would make that
# file on first use, but through a setuid program, which they forbid.
set -u
seconds=${2:-60}
root=${3:-}

has_card() {
  for device in "$root"/sys/bus/pci/devices/*; do
    grep -qs 0x10de "$device/vendor" && grep -qs '^0x03' "$device/class" && return
  done
  return 1
}

make_device_files() {
  nvidia-smi -L || return
  nvidia-modprobe -u -c 0 && return
  modprobe nvidia-uvm || return
  mknod -m 666 "$root/dev/nvidia-uvm" c "$(sed -n 's/ nvidia-uvm$//p' "$root/proc/devices")" 0
}

if ! has_card || grep -Eqs "^\s*devices\s*=\s*[\"']?cpu" "$1"; then exit 0; fi
until make_device_files >/dev/null 2>&1; [ -e "$root/dev/nvidiactl" ] && [ -e "$root/dev/nvidia-uvm" ]; do
  if [ "$((seconds -= 1))" -lt 0 ]; then
    echo "There is an NVIDIA card, but no /dev/nvidiactl and /dev/nvidia-uvm. Is its driver installed?" >&2
    exit 1
  fi
  sleep 1
done
