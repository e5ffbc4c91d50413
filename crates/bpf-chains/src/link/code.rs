//! Joins the functions that the entry point reaches, and resolves their calls and addresses.

use std::collections::HashMap;

use object::elf::{R_BPF_64_32, R_BPF_64_64, STB_WEAK};

use super::data::Data;
use super::elf::{Object, Position, Relocation, Symbol};
use super::lines::Lines;
use super::{LinkError, SourceLine};
use crate::isa::{self, Builtin, Op, Slot};

enum Callee {
    Function(Position),
    Builtin(Builtin),
}

#[derive(Default)]
pub(super) struct Code {
    pub slots: Vec<u64>,
    /// The first instruction of each source line, in order.
    pub lines: Vec<(u32, SourceLine)>,
    /// Each call's slot and target, in order.
    calls: Vec<(usize, Position)>,
}

impl Code {
    pub fn link(
        object: &Object<'_>,
        entry: Position,
        data: &mut Data<'_>,
    ) -> Result<Self, LinkError> {
        let lines = Lines::new(object).unwrap_or_default();
        let (mut code, mut starts) = (Self::default(), HashMap::from([(entry, 0)]));
        code.append(object, entry, &lines, data)?;
        let mut resolved = 0;
        while let Some(&(pc, callee)) = code.calls.get(resolved) {
            let end = code.slots.len();
            let start = *starts.entry(callee).or_insert(end);
            if start == end {
                code.append(object, callee, &lines, data)?;
            }
            let imm = start as i32 - pc as i32 - 1;
            code.slots[pc] = Slot { imm, ..Slot::new(code.slots[pc]) }.encode();
            resolved += 1;
        }
        Ok(code)
    }

    /// Adds one function. Its calls to others are left in `calls`.
    fn append(
        &mut self,
        object: &Object<'_>,
        function: Position,
        lines: &Lines<'_>,
        data: &mut Data<'_>,
    ) -> Result<(), LinkError> {
        let ((index, offset), first) = (function, self.slots.len());
        let section = &object.sections[index];
        let bytes = object
            .function(function)
            .and_then(|symbol| section.data.get(offset as usize..)?.get(..symbol.size as usize));
        let (slots, _) = bytes.ok_or_else(LinkError::damaged)?.as_chunks();
        self.slots.extend(slots.iter().copied().map(u64::from_le_bytes));

        for (pc, offset) in (first..self.slots.len()).zip((offset..).step_by(8)) {
            self.lines.extend(lines.starting_at((index, offset)).map(|line| (pc as u32, line)));
            let (slot, relocation) = (Slot::new(self.slots[pc]), section.relocations.get(&offset));
            match (slot.opcode, relocation.copied()) {
                (isa::CALL, None) if slot.src != isa::LOCAL_CALL => {}
                (isa::CALL, relocation @ (None | Some(Relocation { kind: R_BPF_64_32, .. }))) => {
                    match callee(object, (index, offset), slot, relocation)? {
                        Callee::Function(position) => self.calls.push((pc, position)),
                        Callee::Builtin(builtin) => self.slots[pc] = builtin.call().encode(),
                    }
                }
                (isa::LOAD_CONSTANT, Some(relocation @ Relocation { kind: R_BPF_64_64, .. })) => {
                    let (target, offset) = data.resolve(relocation, slot.imm as u64)?;
                    let pair = self.slots[pc..].first_chunk_mut().ok_or_else(LinkError::damaged)?;
                    let first = Slot { src: isa::SECTION_ADDRESS, imm: target as i32, ..slot };
                    *pair = [first.encode(), offset << 32];
                }
                (_, Some(other)) => {
                    return Err(LinkError::Relocation(section.name.clone(), other.kind));
                }
                (_, None) => {}
            }
        }
        if reaches_its_end(&self.slots[first..]) {
            self.slots.push(Builtin::Abort.call().encode());
        }
        Ok(())
    }
}

/// The target of the call at `position`.
fn callee(
    object: &Object<'_>,
    position: Position,
    call: Slot,
    relocation: Option<Relocation>,
) -> Result<Callee, LinkError> {
    let (section, base) = match relocation.map(|relocation| &object.symbols[relocation.symbol]) {
        None => position,
        Some(Symbol { position: Some(position), .. }) => *position,
        Some(undefined) => {
            let error = || LinkError::Undefined(undefined.name.clone());
            return builtin(undefined).map(Callee::Builtin).ok_or_else(error);
        }
    };
    let target = (section, base.wrapping_add_signed((i64::from(call.imm) + 1) * 8));
    let function = object.function(target).ok_or_else(LinkError::damaged)?;
    Ok(builtin(function).map_or(Callee::Function(target), Callee::Builtin))
}

/// The built-in function that takes the place of `symbol`. An object's own `memcpy` stays, unless
/// it is weak. The header's definitions are only for the kernel.
fn builtin(symbol: &Symbol) -> Option<Builtin> {
    let is_replaceable = symbol.position.is_none() || symbol.binding == STB_WEAK;
    let own_name = is_replaceable.then_some(symbol.name.as_str());
    match symbol.name.strip_prefix("__byway_").or(own_name)? {
        "memcpy" | "memmove" => Some(Builtin::Move),
        "memset" => Some(Builtin::Set),
        "memcmp" | "bcmp" => Some(Builtin::Compare),
        "abort" | "__bpf_trap" => Some(Builtin::Abort),
        _ => None,
    }
}

/// Whether control can pass a function's last instruction. Clang leaves that for a `switch` that
/// covers every case, for `__builtin_unreachable` and after a call that does not return.
fn reaches_its_end(function: &[u64]) -> bool {
    let with_end = [function, &[0]].concat();
    let op = |pc| isa::decode(&with_end, pc, |_| Some(0));
    let jumps_to_end = |pc| matches!(op(pc), Ok(Op::Jump { target } | Op::Branch { target, .. }) if target as usize == function.len());
    let falls_through = |last| op(last).map_or(true, Op::falls_through);
    function.len().checked_sub(1).is_none_or(falls_through) || (0..function.len()).any(jumps_to_end)
}
