version: "2"

linters:
  enable:
    - copyloopvar
    - depguard
    - errorlint
    - gocritic
    - intrange
    - misspell
    - nolintlint
    - predeclared
    - revive
    - unparam
    - usetesting
    - wastedassign
  settings:
    depguard:
      rules:
        # Imports point down the table in docs/architecture.md: each layer is denied those above it.
        train:
          files: ["${config-path}/train/**", "!$test"]
          deny: [
            &testutil {pkg: github.com/lockstep/lockstep/testutil},
          ]
        huggingface:
          files: ["${config-path}/{huggingface,onnx}/**", "!$test"]
          deny: [
            *testutil,
            &train {pkg: github.com/lockstep/lockstep/train},
          ]
        nn:
          files: ["${config-path}/nn/**", "${config-path}/dataset/**", "${config-path}/internal/moments/**", "!$test"]
          deny: [
            *testutil, *train,
            &onnx {pkg: github.com/lockstep/lockstep/onnx},
            &huggingface {pkg: github.com/lockstep/lockstep/huggingface},
          ]
        function:
          files: ["${config-path}/function/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx,
            &nn {pkg: github.com/lockstep/lockstep/nn},
            &dataset {pkg: github.com/lockstep/lockstep/dataset},
          ]
        variable:
          files: ["${config-path}/variable/**", "${config-path}/internal/txn/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset,
            &function {pkg: github.com/lockstep/lockstep/function},
          ]
        autodiff:
          files: ["${config-path}/autodiff/**", "${config-path}/internal/backprop/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function,
            &variable {pkg: github.com/lockstep/lockstep/variable},
          ]
        parallel:
          files: ["${config-path}/parallel/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable,
            &autodiff {pkg: github.com/lockstep/lockstep/autodiff},
          ]
        dlpack:
          files: ["${config-path}/dlpack/**", "${config-path}/device/remote/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff,
            &parallel {pkg: github.com/lockstep/lockstep/parallel},
          ]
        ops:
          files: ["${config-path}/ops/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff, *parallel,
            &dlpack {pkg: github.com/lockstep/lockstep/dlpack},
            &remote {pkg: github.com/lockstep/lockstep/device/remote},
          ]
        step:
          files: ["${config-path}/internal/{span,step,job}/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff, *parallel, *dlpack, *remote,
            &ops {pkg: github.com/lockstep/lockstep/ops},
          ]
        logging:
          files: ["${config-path}/logging/**", "${config-path}/device/{cpu,cuda,opencl,plugin,tensorflow}/**", "${config-path}/internal/{compile,driver,gpu}/**", "!**/gputest/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff, *parallel, *dlpack, *remote, *ops,
            {pkg: github.com/lockstep/lockstep/internal/step},
          ]
        customdevice:
          files: ["${config-path}/customdevice/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff, *parallel, *dlpack, *remote, *ops,
            &logging {pkg: github.com/lockstep/lockstep/logging},
            &cpu {pkg: github.com/lockstep/lockstep/device/cpu},
            &tensorflow {pkg: github.com/lockstep/lockstep/device/tensorflow},
            &plugin {pkg: github.com/lockstep/lockstep/device/plugin},
            &cuda {pkg: github.com/lockstep/lockstep/device/cuda},
            &opencl {pkg: github.com/lockstep/lockstep/device/opencl},
            &gpu {pkg: github.com/lockstep/lockstep/internal/gpu},
          ]
        catalog:
          files: ["${config-path}/internal/{catalog,ir,stream}/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff, *parallel, *dlpack, *remote, *ops, *logging, *cpu, *tensorflow, *plugin, *cuda, *opencl, *gpu,
            &customdevice {pkg: github.com/lockstep/lockstep/customdevice},
          ]
        collective:
          files: ["${config-path}/collective/**", "${config-path}/internal/ccl/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff, *parallel, *dlpack, *remote, *ops, *logging, *cpu, *tensorflow, *plugin, *cuda, *opencl, *gpu, *customdevice,
            &catalog {pkg: github.com/lockstep/lockstep/internal/catalog},
          ]
        # The references would agree with a fault in what they check.
        optest:
          files: ["${config-path}/internal/optest/**", "!$test"]
          deny: [
            *catalog,
            {pkg: github.com/lockstep/lockstep/internal/kernel},
            {pkg: github.com/lockstep/lockstep/internal/elementary},
          ]
        kernel:
          files: ["${config-path}/internal/{kernel,elementary}/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff, *parallel, *dlpack, *remote, *ops, *logging, *cpu, *tensorflow, *plugin, *cuda, *opencl, *gpu, *customdevice,
            &collective {pkg: github.com/lockstep/lockstep/collective},
          ]
        tensor:
          files: ["${config-path}/tensor/**", "!$test"]
          deny: [
            *testutil, *train, *huggingface, *onnx, *nn, *dataset, *function, *variable, *autodiff, *parallel, *dlpack, *remote, *ops, *logging, *cpu, *tensorflow, *plugin, *cuda, *opencl, *gpu, *customdevice, *collective,
            &kernel {pkg: github.com/lockstep/lockstep/internal/kernel},
          ]
        # Heavy dependencies stay where they are needed.
        grpc:
          files: ["!$test", "!${config-path}/device/remote/**"]
          deny: [{pkg: google.golang.org/grpc}]
        protobuf:
          files: ["!$test", "!${config-path}/{device/remote,onnx,train/tensorboard}/**"]
          deny: [{pkg: google.golang.org/protobuf}]
        parquet:
          files: ["!$test", "!${config-path}/dataset/parquet/**"]
          deny: [{pkg: github.com/parquet-go/parquet-go}]
        purego:
          files: ["!$test", "!${config-path}/internal/dynlib/**"]
          deny: [{pkg: github.com/ebitengine/purego}]
        c-libraries:
          files: ["!$test", "!${config-path}/{collective/mpi,device/cuda,device/opencl,device/plugin,device/tensorflow,dlpack}/**"]
          deny: [{pkg: github.com/lockstep/lockstep/internal/dynlib}]
        cloud:
          files: ["!$test", "!${config-path}/variable/blobstore/**"]
          deny: [{pkg: gocloud.dev}]
        bufconn:
          deny: [{pkg: google.golang.org/grpc/test/bufconn, desc: "under synctest it crashes the race detector; use net.Pipe"}]
    errcheck:
      exclude-functions:
        - (*github.com/lockstep/lockstep/parallel.Device).Close # over CPU devices, it cannot fail
        - (*github.com/lockstep/lockstep/device/remote.Worker).Close
        - (*github.com/lockstep/lockstep/device/remote.Cluster).Close
    misspell:
      ignore-rules: [labelled, cancelled]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      - path: internal/kernel/asmgen/ # avo's instructions are meant to read like assembly
        text: dot-imports

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/lockstep/lockstep]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
