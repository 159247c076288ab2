// Package lockstep runs one program on many compute devices. It has no code of its own; start with these:
//
//   - To train data-parallel: packages nn, dataset and train, on a device from package parallel.
//   - To read CSV files, Parquet files and images: dataset/tabular, dataset/parquet and dataset/images.
//   - To watch a job: train/progress for a progress bar, and train/tensorboard for curves.
//   - To keep checkpoints in S3, GCS or Azure: variable/blobstore.
//   - To start from a model of transformers, and hand it back: huggingface.
//   - To run, train or write an ONNX model: onnx.
//   - To compute: ops, with autodiff for gradients, variable for state and function for tracing.
//   - To do so on GPUs: device/cuda and device/opencl, in place of device/cpu.
//   - To use other runtimes: device/tensorflow, device/plugin and dlpack.
//   - To wrap or write a device: customdevice, logging and testutil.
//   - To run collectives on your own slices, and test them: collective and testutil.
//   - To span machines: collective/tcp, collective/mpi and device/remote.
//
// All packages follow the same conventions. Whatever can block takes a context first, or an ops.Scope, which has one.
// Options are functions named With… or Without…, and come last. An error has a tensor.Code for [errors.Is], and nothing
// that a caller passes makes the library panic. Whatever is made from devices or transports owns them, and closes them.
package lockstep
