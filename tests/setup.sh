# shellcheck shell=bash
# Sourced by run.sh and lint.sh: installs what both need, and configures the folder build/.
source deploy/packages.sh

install_build_packages
install_packages ccache git libbenchmark-dev libgmock-dev libgtest-dev
install_python_packages .venv --requirement tests/requirements.txt
cmake --preset default -DYOKE_TESTS=ON -DYOKE_WERROR=ON -DYOKE_CUDA="${YOKE_CUDA:-AUTO}"
