// Package parallel runs one program on many devices.
//
// A parallel [Device] queues each op on all of its components, which run it on their own goroutines. Components
// may be any devices, other parallel ones included; the leaves, depth first, are the replicas. CPU devices that
// are not wrapped store and compute each large mirrored value once, with the same results.
//
// A value on a parallel device is either mirrored or per-device. Constants, [Replicate] and the results of
// [AllReduce], [Broadcast] and [AllGather] are mirrored, as is the result of any op whose operands all are. A
// mirrored value reads like an ordinary one. [Shard], [Pack], [DeviceIndex] and [Vary] give per-device values,
// whose parts may differ in shape, and may be empty.
//
// That distinction is what makes data-parallel training safe. The gradient of a mirrored value is summed over the
// replicas exactly once, a per-device value cannot be assigned to a mirrored variable, and a mirrored value cannot
// be reduced by mistake. A plain device counts as one replica, so the same program runs on it, with the same checks.
package parallel
