//go:build !purego && !noframepointers

#include "textflag.h"

// The offset of stack.hi in the runtime's g, which runtime/cgo depends on too.
#define STACK_HI 8

// func frameAt(offset uintptr) (pc, next uintptr)
TEXT ·frameAt(SB), NOSPLIT|NOFRAME, $0-24
	MOVQ offset+0(FP), AX
	XORL CX, CX
	XORL DX, DX

	// A frame pointer leads to two aligned words: the next one, and the return address.
	TESTQ $7, AX
	JNZ   done
	MOVQ  TLS, BX
	MOVQ  0(BX)(TLS*1), BX
	MOVQ  STACK_HI(BX), BX
	SUBQ  BP, BX
	SUBQ  $16, BX
	CMPQ  AX, BX
	JHI   done

	MOVQ 8(BP)(AX*1), CX
	MOVQ (BP)(AX*1), DX
	SUBQ BP, DX

done:
	MOVQ CX, pc+8(FP)
	MOVQ DX, next+16(FP)
	RET
