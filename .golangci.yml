version: "2"

linters:
  enable:
    - copyloopvar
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
