#include "funcdata.h"

// func clobber(base, multiple uintptr, find *func() string, line *string)
TEXT ·clobber(SB), $16-32
	NO_LOCAL_POINTERS
	MOVQ  find+16(FP), AX
	MOVQ  AX, 0(SP)
	MOVQ  line+24(FP), AX
	MOVQ  AX, 8(SP)
	IMULQ multiple+8(FP), BP
	ADDQ  base+0(FP), BP
	CALL  ·call(SB)
	RET
