# shellcheck shell=bash
# Installs what the checks need, and sets their environment. .ci/run sources it.

tools=${LOCKSTEP_CI_TOOLS:-$HOME/.cache/lockstep-ci}
golangci_version=v2.15.0
golangci=$tools/golangci-lint-$golangci_version/golangci-lint
python_tools=$tools/python-1

# step names what follows, and says when it begins.
step() { printf '\n== %d:%02d %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# conda installs packages into a folder, unless that has been done.
conda() {
  [[ -e $1/.complete ]] && return
  rm -rf "$1"
  micromamba create -y -q -c conda-forge -p "$@"
  touch "$1/.complete"
}

step install
go mod download
[[ -x $golangci ]] ||
  GOBIN=$(dirname "$golangci") go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$golangci_version"
conda "$python_tools" python=3.11 ruff=0.16 mypy=2.3 'numpy>=2.1'
conda "$tools/shellcheck-1" shellcheck=0.11
conda "$tools/mpich-1" mpich=5
conda "$tools/tensorflow-1" 'libtensorflow=2.19.*=cpu*'
conda "$tools/torch-1" python=3.12 pytorch-cpu=2.13 numpy # for torchrun
conda "$tools/tensorboard-1" python=3.12 tensorboard=2.20 'setuptools<81' # its command needs pkg_resources
conda "$tools/cuda-1" cuda-version=13.2 cuda-nvrtc-dev cuda-driver-dev libcublas-dev # the last brings cuda.h

as_root=$([[ $EUID == 0 ]] || echo sudo)
if ! hash qemu-aarch64 mpirun.openmpi ip cc srun 2>/dev/null || ! ls /etc/OpenCL/vendors/pocl.icd /usr/include/CL/cl.h &>/dev/null; then
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends qemu-user openmpi-bin iproute2 gcc libc6-dev \
    pocl-opencl-icd ocl-icd-libopencl1 opencl-c-headers slurm-wlm libpmix-dev
fi

# With the first of these, a test fails where it would skip.
export LOCKSTEP_TEST_ALL=1 LOCKSTEP_TEST_MPICH=$tools/mpich-1 LOCKSTEP_TEST_PYTHON=$python_tools/bin/python
export LOCKSTEP_TENSORFLOW=$tools/tensorflow-1/lib/libtensorflow.so LOCKSTEP_TEST_TORCHRUN=$tools/torch-1/bin/torchrun
export LOCKSTEP_TEST_CUDA=$tools/cuda-1 LOCKSTEP_OPENCL_PLATFORM=Portable LOCKSTEP_TEST_TENSORBOARD=$tools/tensorboard-1/bin/python
export RAPID_SEED=${RAPID_SEED:-1} # the property tests draw the same cases in every run; 0 draws new ones
[[ -z $as_root ]] || export GOFLAGS="${GOFLAGS:-} '-exec=sudo -E env PATH=$PATH'" # for network namespaces

# Four packages at once keep two cores busy while some tests wait, and bound the memory on a machine with more.
# Go's cache of results does not see what a test's child processes read, and the lint step has vetted everything.
# With trimmed paths, a checkout in another folder finds the same builds in the cache.
export GOFLAGS="${GOFLAGS:-$(go env GOFLAGS)} -p=4 -count=1 -vet=off -trimpath"
export CGO_ENABLED=0 # users need none, and steps that agree on it share their builds

# The tests skip the real Llama, and ONNX's own cases, where there are none.
[[ ! -f ../shared/onnx-node-tests.zip ]] || export LOCKSTEP_TEST_ONNX=${LOCKSTEP_TEST_ONNX:-$PWD/../shared/onnx-node-tests.zip}
[[ ! -d ../shared/stories260K ]] || export LOCKSTEP_TEST_LLAMA=${LOCKSTEP_TEST_LLAMA:-$PWD/../shared/stories260K}
