//go:build !purego

#include "textflag.h"

// func frameAt(offset uintptr) (pc, next uintptr)
TEXT ·frameAt(SB), NOSPLIT|NOFRAME, $0-24
	MOVQ  offset+0(FP), AX
	ADDQ  BP, AX
	MOVQ  8(AX), CX
	MOVQ  CX, pc+8(FP)
	MOVQ  (AX), AX
	TESTQ AX, AX
	JZ    done
	SUBQ  BP, AX

done:
	MOVQ AX, next+16(FP)
	RET
