package mpi

// GiveUpAtOnce has cancelled transfers wait no longer.
func GiveUpAtOnce() { lingering = 0 }
