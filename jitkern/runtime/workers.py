"""The machine code of the thread pool: how a launch is shared out, and what a worker does.

The caller writes the job, posts it in each worker's mailbox, and works too. A job is cut into chunks, a few
for each thread. A thread takes its own chunks first, so that it meets the same data in every call, and then
other threads'. So a worker that is asleep or has no core delays nobody: the caller does its share and takes
the job back.
"""

from jitkern.x86 import REFERENCE, Assembler, Label, Mem, Reg
from jitkern.x86.registers import (
    eax,
    ebp,
    ecx,
    edx,
    esi,
    r10d,
    r12,
    r13,
    r13d,
    r14,
    r15,
    rax,
    rbp,
    rbx,
    rcx,
    rdi,
    rdx,
    rsi,
    rsp,
)

MAX_THREADS = 1024
SPIN_TICKS = 150_000  # of the time-stamp counter: about 50 microseconds, before a worker sleeps
WORTH_WAKING = 40_000  # nanoseconds of work. Less than this wakes workers only if such jobs come in a row.

# A job, as the caller lays it out and the pool copies it: eight-byte words.
KERNEL, ARGUMENTS, WORK, THREADS, CHUNKS, SCRATCH, SCRATCH_STRIDE = range(0, 56, 8)  # CHUNKS for each thread
COST, JOB_BYTES = 56, 64
CONTROL = 56  # in the pool's copy, the caller's MXCSR
# The pool's state. What different threads write lies on different cache lines.
BUSY, STARTED, LAST_JOB, STATUS, SEATS = 128, 136, 144, 256, 384
# Each thread's seat.
MAILBOX, INDEX, POOL, NEXT_CHUNK, SEAT_BYTES = 0, 8, 16, 64, 128
IDLE, POSTED, RUNNING, ASLEEP = range(4)
STATE_BYTES = SEATS + MAX_THREADS * SEAT_BYTES

_FUTEX, _YIELD, _FUTEX_WAIT, _FUTEX_WAKE = 202, 24, 128, 129
SAVED = (rbx, rbp, r12, r13, r14, r15)


def word(base: Reg, offset: int = 0) -> Mem:
    """Return the eight bytes at an address."""
    return Mem(8, base, offset)


def enter(asm: Assembler, local_bytes: int = 0) -> None:
    """Save the caller's registers, and make aligned room on the stack."""
    for register in SAVED:
        asm.PUSH(register)
    asm.SUB(rsp, local_bytes + 8)


def leave(asm: Assembler, local_bytes: int = 0) -> None:
    """Undo `enter`."""
    asm.ADD(rsp, local_bytes + 8)
    for register in reversed(SAVED):
        asm.POP(register)


def pool_code() -> tuple[bytes, int]:
    """Return the code, which starts with `share(state, job)`, and where `work(seat)` is in it."""
    asm = Assembler(REFERENCE)
    take_chunks, worker = Label(), Label()
    _share(asm, take_chunks)
    asm.bind(take_chunks)
    _take_chunks(asm)
    asm.bind(worker)
    _work(asm, take_chunks)
    return asm.finish(), asm.offset(worker)


def _seat(asm: Assembler, seat: Reg, index: Reg) -> None:
    asm.IMUL(seat, index, SEAT_BYTES)
    asm.LEA(seat, Mem(0, rbx, SEATS, seat))


def _swap_mailbox(asm: Assembler, seat: Reg, expected: int, new: int) -> None:
    """Set ZF if the mailbox held `expected` and now holds `new`. Else eax is what it holds."""
    asm.MOV(eax, expected)
    asm.MOV(ecx, new)
    asm.lock()
    asm.CMPXCHG(Mem(4, seat, MAILBOX), ecx)


def _futex(asm: Assembler, seat: Reg, operation: int, value: int) -> None:
    asm.LEA(rdi, Mem(0, seat, MAILBOX))
    asm.MOV(esi, operation)
    asm.MOV(edx, value)
    asm.XOR(r10d, r10d)
    asm.MOV(eax, _FUTEX)
    asm.SYSCALL()


def _share(asm: Assembler, take_chunks: Label) -> None:
    """Run the job at rsi on the pool at rdi, or on this thread alone if another caller has the pool."""
    alone = Label()
    _claim_pool(asm, alone)
    enter(asm)
    _copy_job(asm)
    _post_job(asm)
    asm.XOR(esi, esi)
    asm.CALL(take_chunks)
    _collect_workers(asm)
    _release_pool(asm)
    leave(asm)
    asm.RET()

    asm.bind(alone)
    asm.MOV(rax, word(rsi, KERNEL))
    asm.MOV(rdi, word(rsi, ARGUMENTS))
    asm.MOV(rdx, word(rsi, WORK))
    asm.MOV(rcx, word(rsi, SCRATCH))
    asm.XOR(esi, esi)
    asm.JMP(rax)


def _claim_pool(asm: Assembler, alone: Label) -> None:
    """Mark the pool busy; or go to `alone` if it is, or if the job is not worth waking it for."""
    worthwhile = Label()
    asm.CMP(word(rsi, THREADS), 1)
    asm.JE(alone)
    _ticks(asm)
    asm.MOV(rcx, word(rdi, LAST_JOB))
    asm.MOV(word(rdi, LAST_JOB), rax)
    asm.SUB(rax, rcx)
    asm.CMP(rax, 2 * SPIN_TICKS)
    asm.JB(worthwhile)
    asm.CMP(word(rsi, COST), WORTH_WAKING)
    asm.JL(alone)
    asm.bind(worthwhile)
    asm.MOV(eax, 1)
    asm.XCHG(word(rdi, BUSY), rax)
    asm.TEST(eax, eax)
    asm.JNZ(alone)


def _copy_job(asm: Assembler) -> None:
    """Put the job where workers read it. Leave the pool in rbx, and the job's thread count in r12."""
    asm.MOV(rbx, rdi)
    for field in (KERNEL, ARGUMENTS, WORK, CHUNKS, SCRATCH, SCRATCH_STRIDE):
        asm.MOV(rax, word(rsi, field))
        asm.MOV(word(rbx, field), rax)
    asm.STMXCSR(Mem(4, rbx, CONTROL))
    asm.MOV(r12, word(rsi, THREADS))
    asm.CMP(r12, word(rbx, STARTED))
    asm.CMOVG(r12, word(rbx, STARTED))
    asm.MOV(word(rbx, THREADS), r12)


def _post_job(asm: Assembler) -> None:
    """Give every seat its chunks back, and only then tell the workers, waking those that sleep."""
    reset, post, posted = Label(), Label(), Label()
    asm.XOR(r13d, r13d)
    asm.bind(reset)
    _seat(asm, r14, r13)
    asm.MOV(word(r14, NEXT_CHUNK), 0)
    asm.INC(r13)
    asm.CMP(r13, r12)
    asm.JL(reset)

    asm.bind(post)
    asm.DEC(r13)
    asm.JZ(posted)
    _seat(asm, r14, r13)
    asm.MOV(eax, POSTED)
    asm.XCHG(Mem(4, r14, MAILBOX), eax)
    asm.CMP(eax, ASLEEP)
    asm.JNE(post)
    _futex(asm, r14, _FUTEX_WAKE, 1)
    asm.JMP(post)
    asm.bind(posted)


def _collect_workers(asm: Assembler) -> None:
    """Take the job back from the workers that have not started, and wait for those that have."""
    collect, collected, wait = Label(), Label(), Label()
    asm.bind(collect)
    asm.DEC(r12)
    asm.JZ(collected)
    _seat(asm, r14, r12)
    _swap_mailbox(asm, r14, POSTED, IDLE)
    asm.XOR(r13d, r13d)
    asm.bind(wait)
    asm.CMP(Mem(4, r14, MAILBOX), RUNNING)
    asm.JNE(collect)
    asm.PAUSE()
    asm.INC(r13)
    asm.CMP(r13, 500)
    asm.JL(wait)
    asm.MOV(eax, _YIELD)  # the worker may be waiting for this very core
    asm.SYSCALL()
    asm.JMP(wait)
    asm.bind(collected)


def _release_pool(asm: Assembler) -> None:
    """Free the pool for the next job, and leave this one's status in rax."""
    succeeded = Label()
    asm.MOV(rax, word(rbx, STATUS))
    asm.TEST(rax, rax)
    asm.JZ(succeeded)
    asm.MOV(word(rbx, STATUS), 0)
    asm.bind(succeeded)
    asm.MOV(rcx, rax)
    _ticks(asm)
    asm.MOV(word(rbx, LAST_JOB), rax)
    asm.MOV(rax, rcx)
    asm.MOV(word(rbx, BUSY), 0)


def _take_chunks(asm: Assembler) -> None:
    """As thread rsi of the pool at rbx, run chunks until none is left."""
    take, move_on = Label(), Label()
    enter(asm)
    asm.MOV(r12, rsi)  # whose chunks are being taken
    asm.MOV(r13, word(rbx, THREADS))  # how many seats are left to visit
    asm.MOV(r15, word(rbx, SCRATCH_STRIDE))
    asm.IMUL(r15, rsi)
    asm.ADD(r15, word(rbx, SCRATCH))

    asm.bind(take)
    _seat(asm, r14, r12)
    asm.MOV(rcx, word(rbx, CHUNKS))
    asm.CMP(word(r14, NEXT_CHUNK), rcx)  # looking first leaves the line shared
    asm.JGE(move_on)
    asm.MOV(ebp, 1)
    asm.lock()
    asm.XADD(word(r14, NEXT_CHUNK), rbp)
    asm.CMP(rbp, rcx)
    asm.JGE(move_on)
    asm.MOV(rax, r12)
    asm.IMUL(rax, rcx)
    asm.ADD(rbp, rax)
    asm.IMUL(rcx, word(rbx, THREADS))
    for bound, chunk in ((rsi, 0), (rdx, 1)):  # chunk i of n starts at item i * work / n
        asm.LEA(rax, Mem(0, rbp, chunk))
        asm.MUL(word(rbx, WORK))
        asm.DIV(rcx)
        asm.MOV(bound, rax)
    asm.CMP(rsi, rdx)
    asm.JE(take)
    asm.MOV(rdi, word(rbx, ARGUMENTS))
    asm.MOV(rcx, r15)
    asm.CALL(word(rbx, KERNEL))
    asm.TEST(rax, rax)
    asm.JZ(take)
    asm.MOV(word(rbx, STATUS), rax)
    asm.JMP(take)

    asm.bind(move_on)
    asm.XOR(eax, eax)
    asm.INC(r12)
    asm.CMP(r12, word(rbx, THREADS))
    asm.CMOVE(r12, rax)
    asm.DEC(r13)
    asm.JNZ(take)
    leave(asm)
    asm.RET()


def _ticks(asm: Assembler) -> None:
    asm.RDTSC()
    asm.SHL(rdx, 32)
    asm.OR(rax, rdx)


def _work(asm: Assembler, take_chunks: Label) -> None:
    """Serve the seat at rdi for ever."""
    rest, spin, sleep, claim = (Label() for _ in range(4))
    enter(asm)
    asm.MOV(rbp, rdi)
    asm.MOV(rbx, word(rbp, POOL))
    asm.bind(rest)
    _ticks(asm)
    asm.MOV(r12, rax)
    asm.bind(spin)
    asm.CMP(Mem(4, rbp, MAILBOX), POSTED)
    asm.JE(claim)
    asm.PAUSE()
    _ticks(asm)
    asm.SUB(rax, r12)
    asm.CMP(rax, SPIN_TICKS)
    asm.JB(spin)

    _swap_mailbox(asm, rbp, IDLE, ASLEEP)
    asm.bind(sleep)
    _futex(asm, rbp, _FUTEX_WAIT, ASLEEP)
    asm.CMP(Mem(4, rbp, MAILBOX), ASLEEP)
    asm.JE(sleep)
    asm.JMP(rest)

    asm.bind(claim)
    _swap_mailbox(asm, rbp, POSTED, RUNNING)
    asm.JNE(rest)
    asm.LDMXCSR(Mem(4, rbx, CONTROL))
    asm.MOV(rsi, word(rbp, INDEX))
    asm.CALL(take_chunks)
    asm.MOV(Mem(4, rbp, MAILBOX), IDLE)
    asm.JMP(rest)
