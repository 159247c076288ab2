// Package onnx runs, trains and writes ONNX models, in plain Go.
//
// [Load] gives a model's weights as variables under their own names, and the model as a function of handles. It runs on
// any device, and can be differentiated. With sharded inputs it gives what it would for the whole batch, and where that
// cannot be done it fails and names the node: nothing is computed wrongly in silence. [Model.Save] writes a loaded model
// with its trained weights, and [Export] any model that is written in Go.
//
// docs/onnx.md has the operators and the limits.
package onnx
