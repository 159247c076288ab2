//go:build !purego

#include "textflag.h"

// func returnAddress(depth int) uintptr
TEXT ·returnAddress(SB), NOSPLIT|NOFRAME, $0-16
	MOVQ depth+0(FP), CX
	MOVQ BP, AX

next:
	TESTQ AX, AX
	JZ    done
	TESTQ CX, CX
	JZ    found
	MOVQ  (AX), AX
	DECQ  CX
	JMP   next

found:
	MOVQ 8(AX), AX

done:
	MOVQ AX, ret+8(FP)
	RET
