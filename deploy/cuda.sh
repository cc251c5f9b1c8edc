# shellcheck shell=bash
# Finds or installs a CUDA toolkit that suits this machine's cards. Source it after packages.sh.

CUDA_FOLDER=$PWD/.cache/cuda
CUDA_PACKAGE='cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.2'
CUDA_ARCHIVE=https://developer.nvidia.com/cuda-toolkit-archive
NCCL_VERSION=2.28.9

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

# cuda_major NVCC prints its major version, or 0 if NVCC is empty.
cuda_major() {
  if [[ -z $1 ]]; then echo 0; else "$1" --version | sed -n 's/.*release \([0-9]*\).*/\1/p'; fi
}

# has_nccl ROOT says whether the system or the toolkit in ROOT has NCCL's header.
has_nccl() {
  [[ -f /usr/include/nccl.h || -f $1/include/nccl.h || -f ${NCCL_ROOT:-/usr/local}/include/nccl.h ]]
}

# pypi_folder NAME is where NVIDIA's package put that part.
pypi_folder() { echo "$CUDA_FOLDER"/lib/python3*/site-packages/nvidia/"$1"; }

# use_toolkit NVCC adds that toolkit to the array `cmake_options`, and installs NCCL if it lacks it.
use_toolkit() {
  cmake_options+=(-DYOKE_CUDA=ON "-DNVCC=$1")
  # The system's NCCL goes with the system's toolkit.
  if [[ $1 == "$CUDA_FOLDER"/* ]] || ! has_nccl "$(dirname "$(realpath "$1")")/.."; then
    echo "Installing NCCL from NVIDIA's PyPI package into $CUDA_FOLDER"
    install_python_packages "$CUDA_FOLDER" "nvidia-nccl-cu$(cuda_major "$1")==$NCCL_VERSION"
    cmake_options+=("-DNCCL_ROOT=$(pypi_folder nccl)")
  fi
}

# Uses a toolkit that suits the cards and their driver, or fails and says what to install.
prepare_cuda() {
  local cards driver nvcc major newest=13
  cards=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>&1) ||
    refuse_gpu "there is an NVIDIA card, but nvidia-smi fails ($cards)." \
      "Install NVIDIA's driver, version 580 or later, and reboot."
  [[ -n $(awk -F', ' '$2 + 0 >= 7' <<<"$cards") ]] ||
    refuse_gpu "Yoke needs compute capability 7.0 (Volta) or later, and this card has ${cards##*, }."
  driver=${cards%%.*}
  ((driver >= 525)) || refuse_gpu "NVIDIA's driver $driver is too old. Install 580 or later."

  if ((driver < 580)); then newest=12; fi

  nvcc=$(find_nvcc)
  major=$(cuda_major "$nvcc")
  # PyPI's packages of CUDA 12 do not include nvcc.
  if [[ $major != 12 && -z $(awk -F', ' '$2 + 0 >= 7.5' <<<"$cards") ]]; then
    refuse_gpu "a Volta card needs CUDA 12: install it from $CUDA_ARCHIVE and set CUDA_HOME to it."
  elif ((major < 12 || major > newest)); then
    ((newest == 13)) || refuse_gpu "CUDA 13 needs driver 580, and this is $driver. Upgrade the" \
      "driver, or install CUDA 12 from $CUDA_ARCHIVE and set CUDA_HOME to it."
    echo "Installing CUDA 13 from NVIDIA's PyPI packages into $CUDA_FOLDER"
    install_python_packages "$CUDA_FOLDER" "$CUDA_PACKAGE"
    ln -sfn lib "$(pypi_folder cu13)/lib64" # Where nvcc looks for the runtime.
    nvcc=$(pypi_folder cu13)/bin/nvcc
  fi
  use_toolkit "$nvcc"
}
