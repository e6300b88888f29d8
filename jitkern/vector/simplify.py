"""The few rewrites that turn straightforward generator code into tight machine code."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter

from jitkern.vector.ir import KIND_BYTES, Address, Instruction, Operand, View, Virtual, fits_32_bits
from jitkern.vector.liveness import Loop, number

_position = attrgetter("position")


def simplify(recorded: list[Instruction], embedded_broadcast: bool) -> list[Instruction]:
    """Fold addresses, loads and masks into their users, drop dead code, and compute variables in place."""
    code = list(_flatten(recorded))
    loops = number(code)
    for instruction in code:
        for place, source in enumerate(instruction.sources):
            if isinstance(source, Address):
                instruction.sources[place] = _fold_address(source, instruction, loops[instruction.position])
                if instruction.sources[place] is not source:
                    instruction.find_inputs()
    _mark_live(code)
    for instruction in code:
        if instruction.live and instruction.form == "blend":
            _fuse_blend(instruction)
        if instruction.live and instruction.memory >= 0:
            _fold_load(instruction, embedded_broadcast)
    _coalesce([instruction for instruction in code if instruction.live])
    return [instruction for instruction in code if instruction.live]


def _flatten(code: list[Instruction]) -> Iterator[Instruction]:
    for instruction in code:
        yield instruction
        if instruction.followers:
            yield from _flatten(instruction.followers)


def _writer(operand: object) -> Instruction | None:
    """Return the instruction that made an immutable value."""
    if isinstance(operand, View) and not operand.virtual.mutable and operand.virtual.writers:
        return operand.virtual.writers[0]
    return None


def _unchanged(virtuals: list[Virtual], after: int, before: int) -> bool:
    """Tell whether none of these is assigned between two positions."""
    for virtual in virtuals:
        if virtual.mutable:
            following = bisect_right(virtual.writers, after, key=_position)
            if following < len(virtual.writers) and virtual.writers[following].position < before:
                return False
    return True


def _fold_address(address: Address, user: Instruction, loop: Loop | None) -> Address:
    """Absorb the additions and small shifts that made an address's registers."""
    while True:
        size, base, disp, scaled, scale, broadcast = address
        of_base, of_scaled = _foldable(base, user, loop), _foldable(scaled, user, loop)
        if of_base is None and of_scaled is None:
            return address
        if scaled and scale == 1 and isinstance(base, View) and _is_shift(of_base) > _is_shift(of_scaled):
            base, of_base, scaled, of_scaled = scaled, of_scaled, base, of_base
        if of_base and isinstance(inner := of_base.sources[0], Address):
            # A sum of two registers made outside this loop stays one register.
            same_loop = loop is None or loop.start < of_base.position
            if inner.scaled is None:
                base, disp = inner.base, disp + inner.disp
            elif scaled is None and same_loop:
                base, disp, scaled, scale = inner.base, disp + inner.disp, inner.scaled, inner.scale
        match of_scaled and of_scaled.sources:
            case [Address(base=View() as start, disp=offset, scaled=None)]:
                scaled, disp = start, disp + offset * scale
            case [View() as shifted, int(count)] if scale << count <= 8:
                scaled, scale = shifted, scale << count
        if (base is address.base and scaled is address.scaled) or not fits_32_bits(disp):
            return address
        address = Address(size, base, disp, scaled, scale, broadcast)


def _foldable(operand: object, user: Instruction, loop: Loop | None) -> Instruction | None:
    """Return the addition or shift that made a register, if its inputs are the same wherever `user` runs."""
    writer = _writer(operand)
    if writer is None or writer.mnemonic not in ("lea", "shl"):
        return None
    horizon = user.position if loop is None else loop.extend(writer.position, user.position)
    return writer if _unchanged(writer.inputs, writer.position, horizon) else None


def _is_shift(instruction: Instruction | None) -> bool:
    return instruction is not None and instruction.mnemonic == "shl"


def _mark_live(code: list[Instruction]) -> None:
    """Mark the instructions that an effect depends on, and list each register's users among them."""
    pending = [each for each in code if each.result is None and each.form != "copy"]
    while pending:
        instruction = pending.pop()
        instruction.live = True
        for virtual in instruction.inputs:
            if not virtual.users:
                pending.extend(virtual.writers)
            virtual.users.append(instruction)


def _movable_writer(operand: Operand, user: Instruction) -> Instruction | None:
    """Return the writer of a value that only `user` reads, if it could as well run where `user` does."""
    writer = _writer(operand)
    if writer is None or not isinstance(operand, View) or len(operand.virtual.users) != 1:
        return None
    if writer.epoch != user.epoch or not _unchanged(writer.inputs, writer.position, user.position):
        return None
    return writer


def _absorb(writer: Instruction, user: Instruction) -> None:
    writer.live = False
    user.find_inputs()
    for virtual in writer.inputs:
        virtual.users.append(user)


def _fold_load(user: Instruction, embedded_broadcast: bool) -> None:
    """Turn a load that is used once into its user's memory operand."""
    sources, last = user.sources, user.memory
    if Address in map(type, sources):
        return
    places = (last, last - 1, 0) if user.form == "fma" else (last, last - 1) if user.commutes else (last,)
    for place in places:
        source = sources[place]
        load = _movable_writer(source, user)
        if load is None or load.form not in ("load", "broadcast"):
            continue
        address, spread = load.sources[0], load.form == "broadcast"
        assert isinstance(address, Address) and isinstance(source, View)
        wanted = user.element if spread else user.memory_size or KIND_BYTES[source.kind]
        if address.size == wanted and (embedded_broadcast or not spread):
            sources[place] = address._replace(broadcast=KIND_BYTES[source.kind] // wanted if spread else 0)
            if place == last - 1:  # An addend stays first: the allocator finds the form that takes it.
                sources[place], sources[last] = sources[last], sources[place]
            _absorb(load, user)
            return


def _fuse_blend(blend: Instruction) -> None:
    """Turn `where(mask, operation(...), other)` into the operation under a write mask."""
    chosen, kept = blend.sources[-1], blend.sources[:-1]
    writer = _movable_writer(chosen, blend)
    if writer is None or writer.mask is not None or writer.element != blend.element:
        return
    if writer.result != chosen:  # only a low part is chosen
        return
    if writer.form == "plain":
        blend.form, blend.mnemonic = "tied" if kept else "plain", writer.mnemonic
        blend.sources = kept + writer.sources
        blend.memory = writer.memory + len(kept) if writer.memory >= 0 else -1
    elif writer.form == "fma" and kept == writer.sources[:1]:
        blend.form, blend.mnemonic = "tied", writer.mnemonic.format(231)
        blend.sources, blend.memory = writer.sources, writer.memory
    else:
        return
    blend.commutes = writer.commutes
    _absorb(writer, blend)


def _coalesce(code: list[Instruction]) -> None:
    """Compute `variable.set(expression)` straight into the variable."""
    touched: dict[Virtual, int] = {}  # where each variable was last read or written
    for instruction in code:
        result = instruction.result
        if instruction.form == "copy" and result is not None and result.virtual in touched:
            _write_in_place(instruction, result.virtual, touched[result.virtual])
        for virtual in instruction.inputs:
            if virtual.mutable:
                touched[virtual] = instruction.position
        if result is not None and result.virtual.mutable:
            touched[result.virtual] = instruction.position


def _write_in_place(copy: Instruction, variable: Virtual, last_touched: int) -> None:
    """Rename the copied value to `variable`, and with it the chain of values that it accumulates on."""
    source, consumer = copy.sources[0], copy
    while isinstance(source, View) and (writer := _writer(source)) and writer.result is not None:
        value = source.virtual
        last_user = max(value.users, key=_position)
        if value.kind != variable.kind or writer.position < last_touched:
            return
        if writer.block != copy.block or last_user.block != copy.block:
            return
        if last_user.position > consumer.position and not (
            consumer is copy and _unchanged([variable], copy.position, last_user.position)
        ):
            return
        writer.result = View(variable, writer.result.kind)
        for user in value.users:
            user.sources = [_renamed(operand, value, variable) for operand in user.sources]
            if user.mask is not None and user.mask.virtual is value:
                user.mask = View(variable, "k")
            user.find_inputs()
        copy.live = False
        if writer.form not in ("tied", "fma") or writer.mnemonic.startswith("vgather"):
            return
        source, consumer = writer.sources[0], writer


def _renamed(operand: Operand, old: Virtual, new: Virtual) -> Operand:
    def view(each: View) -> View:
        return View(new, each.kind) if each.virtual is old else each

    if isinstance(operand, View):
        return view(operand)
    if isinstance(operand, Address):
        base = view(operand.base) if isinstance(operand.base, View) else operand.base
        return operand._replace(base=base, scaled=operand.scaled and view(operand.scaled))
    return operand
