#!/usr/bin/env bash
# Builds a folder that checks and times a GPU on a Linux machine which has PyTorch, and needs no Go and no network there.
#
#   bench/gpu_bundle.sh FOLDER     here; set GOARCH if that machine's is another
#   python FOLDER/gpu_check.py     there
set -euo pipefail
[[ $# == 1 && $1 != -* ]] || { echo "usage: $0 FOLDER" >&2; exit 2; }
mkdir -p "$1"
folder=$(realpath "$1")
cd "$(dirname "$0")/.."

export CGO_ENABLED=0 GOOS=linux
flags=(-trimpath '-ldflags=-s -w')
go build "${flags[@]}" -o "$folder/" ./cmd/lockstep ./examples/llama
go test -c "${flags[@]}" -o "$folder/" ./internal/gpu
cp bench/gpu_check.py bench/gpu_llama.py "$folder"
du -sh "$folder"
