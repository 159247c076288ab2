package collective

// RunMembers is the common part of Run and RunOver.
var RunMembers = run
