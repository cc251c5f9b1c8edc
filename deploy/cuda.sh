# shellcheck shell=bash
# Finds or installs a CUDA toolkit that suits this machine's cards. Source it after packages.sh.

CUDA_FOLDER=$PWD/.cache/cuda
CUDA_PACKAGE='cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.2'
NCCL_VERSION=2.28.9

refuse_gpu() { fail "$* To use only the CPU, run: deploy/quickstart.sh --cpu"; }

# The bus is asked too, since a card without a driver is still a card.
has_nvidia_card() {
  local device
  if nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then return 0; fi
  for device in /sys/bus/pci/devices/*; do
    if grep -qs 0x10de "$device/vendor" && grep -qs '^0x03' "$device/class"; then return 0; fi
  done
  return 1
}

find_nvcc() {
  PATH=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin command -v nvcc || true
}

# has_nccl ROOT says whether the system or the toolkit in ROOT has NCCL's header.
has_nccl() {
  [[ -f /usr/include/nccl.h || -f $1/include/nccl.h || -f ${NCCL_ROOT:-/usr/local}/include/nccl.h ]]
}

# pypi_folder NAME is where NVIDIA's package put that part.
pypi_folder() { echo "$CUDA_FOLDER"/lib/python3*/site-packages/nvidia/"$1"; }

# Adds to the array `cmake_options` what a CUDA build needs, or fails and says what to install.
prepare_cuda() {
  local cards driver oldest newest=13 nvcc major=0
  cards=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>&1) ||
    refuse_gpu "there is an NVIDIA card, but nvidia-smi fails ($cards)." \
      "Install NVIDIA's driver, version 580 or later, and reboot."
  driver=${cards%%.*}
  oldest=$(awk -F', ' '$2 + 0 >= 7 { print $2 * 10 }' <<<"$cards" | sort -n | sed -n 1p)
  [[ -n $oldest ]] || refuse_gpu "Yoke needs a card of compute capability 7.0 (Volta) or later."
  ((driver >= 525)) || refuse_gpu "NVIDIA's driver $driver is too old. Install 580 or later."
  if ((driver < 580 || oldest < 75)); then newest=12; fi

  nvcc=$(find_nvcc)
  [[ -z $nvcc ]] || major=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
  if ((major < 12 || major > newest)); then
    # PyPI's packages of CUDA 12 do not include nvcc.
    local advice="from https://developer.nvidia.com/cuda-toolkit-archive and set CUDA_HOME to it."
    ((oldest >= 75)) || refuse_gpu "a Volta card needs CUDA 12. Install CUDA 12.9 $advice"
    ((driver >= 580)) || refuse_gpu "CUDA 13 needs driver 580, and this is $driver." \
      "Upgrade the driver, or install CUDA 12 $advice"
    echo "Installing CUDA 13 from NVIDIA's PyPI packages into $CUDA_FOLDER"
    install_python_packages "$CUDA_FOLDER" "$CUDA_PACKAGE"
    ln -sfn lib "$(pypi_folder cu13)/lib64" # Where nvcc looks for the runtime.
    nvcc=$(pypi_folder cu13)/bin/nvcc
    major=13
  fi
  cmake_options+=(-DYOKE_CUDA=ON "-DNVCC=$nvcc")

  # The system's NCCL goes with the system's toolkit.
  if [[ $nvcc == "$CUDA_FOLDER"/* ]] || ! has_nccl "$(dirname "$(realpath "$nvcc")")/.."; then
    echo "Installing NCCL from NVIDIA's PyPI package into $CUDA_FOLDER"
    install_python_packages "$CUDA_FOLDER" "nvidia-nccl-cu$major==$NCCL_VERSION"
    cmake_options+=("-DNCCL_ROOT=$(pypi_folder nccl)")
  fi
}
