// Package onnx runs, trains and writes ONNX models, in plain Go.
//
// [Load] turns a model's weights into variables under their own names, and its graph into a function of handles, [Model.Call].
// That function runs on any device and can be differentiated. With sharded inputs it gives the results of the whole batch,
// or fails with the name of the node that prevents it. [Model.Save] writes a loaded model with its trained weights, and
// [Export] writes a model that is defined in Go.
//
// docs/onnx.md in the repository has the limits, and docs/operators.md lists the operators.
package onnx
