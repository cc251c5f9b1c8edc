# shellcheck shell=bash
# Finds or installs a CUDA toolkit that suits this machine's cards. Source it after packages.sh.

CUDA_FOLDER=$PWD/.cache/cuda
CUDA_PACKAGE='cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.2'
CUDA_ARCHIVE=https://developer.nvidia.com/cuda-toolkit-archive
SYSTEM_PREFIXES=(/usr/local /usr)
NCCL_VERSION=2.28.9
OLDEST_NCCL=22700 # Earlier ones fail on the RTX 50 series.

# The caller sets `cpu_command` to the way of running it without a GPU.
refuse_gpu() { fail "$* To use only the CPU, run: ${cpu_command:?}"; }

driver_shows_card() { nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; }

# The bus is asked too, since a card without a driver is still a card.
has_nvidia_card() {
  local device
  if driver_shows_card; then return 0; fi
  for device in /sys/bus/pci/devices/*; do
    if grep -qs 0x10de "$device/vendor" && grep -qs '^0x03' "$device/class"; then return 0; fi
  done
  return 1
}

find_nvcc() {
  PATH=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin command -v nvcc || true
}

# Versions are numbers here: 1208 is CUDA 12.8, and 22809 is NCCL 2.28.9.
as_number() { awk -F. 'NF { print $1 * 100 + $2; exit }'; }

# The releases of CUDA that suit the cards and their driver. prepare_cuda narrows them.
oldest_cuda=1200
newest_cuda=9999
suits_cards() { ((${1:-0} >= oldest_cuda && ${1:-0} <= newest_cuda)); }

# cuda_release NVCC prints its version, or 0 if NVCC is empty.
cuda_release() {
  if [[ -z $1 ]]; then echo 0; else "$1" --version | sed -n 's/.*release //p' | as_number; fi
}

# find_nccl ROOT prints the prefix of an NCCL that suits the cards: NCCL_ROOT, the toolkit in ROOT,
# or the system's. Like a toolkit, NCCL has code only for the cards of the CUDA that built it.
find_nccl() {
  local prefix version cuda
  for prefix in ${NCCL_ROOT:+"$NCCL_ROOT"} "$1" "${SYSTEM_PREFIXES[@]}"; do
    [[ -f $prefix/include/nccl.h ]] || continue
    version=$(awk '/^#define NCCL_VERSION_CODE / { print $3 }' "$prefix/include/nccl.h")
    cuda=$(grep -ahsom1 'NCCL version [0-9.]*+cuda[0-9.]*' "$prefix"/lib{,64,/*-linux-gnu}/libnccl.so.2 |
      sed 's/.*+cuda//' | as_number || true)
    if ((${version:-0} >= OLDEST_NCCL)) && suits_cards "$cuda"; then echo "$prefix" && return; fi
  done
}

# pypi_folder NAME is where NVIDIA's package put that part.
pypi_folder() { echo "$CUDA_FOLDER"/lib/python3*/site-packages/nvidia/"$1"; }

# install_toolkit installs CUDA 13, and sets `nvcc` to its compiler.
install_toolkit() {
  echo "Installing CUDA 13 from NVIDIA's PyPI packages into $CUDA_FOLDER"
  install_python_packages "$CUDA_FOLDER" "$CUDA_PACKAGE"
  ln -sfn lib "$(pypi_folder cu13)/lib64" # Where nvcc looks for the runtime.
  nvcc=$(pypi_folder cu13)/bin/nvcc
}

# use_toolkit NVCC adds that toolkit to the array `cmake_options`, and installs NCCL if none suits.
use_toolkit() {
  local nccl=
  # The system's NCCL goes with the system's toolkit.
  [[ $1 == "$CUDA_FOLDER"/* ]] || nccl=$(find_nccl "$(dirname "$(dirname "$(realpath "$1")")")")
  if [[ -z $nccl ]]; then
    echo "Installing NCCL from NVIDIA's PyPI package into $CUDA_FOLDER"
    install_python_packages "$CUDA_FOLDER" \
      "nvidia-nccl-cu$(($(cuda_release "$1") / 100))==$NCCL_VERSION"
    nccl=$(pypi_folder nccl)
  fi
  # An earlier run may have left another NCCL in CMake's cache.
  cmake_options+=(-UNCCL_INCLUDE_DIR -UNCCL_LIBRARY -DYOKE_CUDA=ON "-DNVCC=$1" "-DNCCL_ROOT=$nccl")
}

# oldest_cuda_for CAPABILITY prints the first release that has code for such a card.
oldest_cuda_for() {
  case $1 in
    ???) echo 1200 ;;
    1000 | 1200) echo 1208 ;;
    1003 | 1201) echo 1209 ;;
    *) echo 1300 ;;
  esac
}

# Uses a toolkit that suits the cards and their driver, or fails and says what to install.
prepare_cuda() {
  local cards capabilities driver nvcc wanted
  cards=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>&1) ||
    refuse_gpu "there is an NVIDIA card, but nvidia-smi fails ($cards)." \
      "Install NVIDIA's driver, version 580 or later, and reboot."
  capabilities=$(awk -F', ' '$2 + 0 >= 7 { print $2 }' <<<"$cards" | sort -n)
  [[ -n $capabilities ]] ||
    refuse_gpu "Yoke needs compute capability 7.0 (Volta) or later, and this card has ${cards##*, }."
  driver=${cards%%.*}
  ((driver >= 525)) || refuse_gpu "NVIDIA's driver $driver is too old. Install 580 or later."

  oldest_cuda=$(oldest_cuda_for "$(tail -1 <<<"$capabilities" | as_number)")
  newest_cuda=$((driver < 580 ? 1299 : 1399))
  wanted="CUDA 12"
  ((oldest_cuda == 1200)) || wanted+=".$((oldest_cuda % 100)) or a later 12"
  nvcc=$(find_nvcc)

  # CUDA 13 has no code for Volta. Without CUDA 12, such a card is left out if there are others.
  if (($(as_number <<<"$capabilities") < 705 && $(cuda_release "$nvcc") / 100 == 12)) &&
    suits_cards "$(cuda_release "$nvcc")"; then
    newest_cuda=1299
  elif (($(tail -1 <<<"$capabilities" | as_number) < 705)); then
    refuse_gpu "a Volta card needs CUDA 12: install it from $CUDA_ARCHIVE and set CUDA_HOME to it."
  elif ! suits_cards "$(cuda_release "$nvcc")"; then
    # PyPI's packages of CUDA 12 do not include nvcc.
    ((driver >= 580)) || refuse_gpu "CUDA 13 needs driver 580, and this is $driver. Upgrade the" \
      "driver, or install $wanted from $CUDA_ARCHIVE and set CUDA_HOME to it."
    install_toolkit
  fi
  use_toolkit "$nvcc"
}
