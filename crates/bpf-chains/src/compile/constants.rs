//! Finds the registers that hold the same value whenever an instruction is reached.
//!
//! Most addresses are such constants, and an access to one needs no check at run time. The analysis
//! ignores the conditions of branches, so its results also hold on mispredicted paths.

use crate::Program;
use crate::interpret::arithmetic;
use crate::isa::{Alu, FRAME_POINTER, Op, Operand};
use crate::layout::ARENA_ADDRESS;

/// The value of each register, where it is known.
pub(super) type Known = [Option<u64>; FRAME_POINTER as usize + 1];

/// What is known before each instruction, or `None` for one that cannot be reached. A register
/// becomes unknown only once, so this visits each instruction a bounded number of times.
pub(super) fn analyse(program: &Program) -> Vec<Option<Known>> {
    let layout = &program.layout;
    let mut entry = [Some(0); _];
    entry[1] = Some(ARENA_ADDRESS + layout.context.start as u64);
    entry[2] = Some(layout.context.len() as u64);
    entry[usize::from(FRAME_POINTER)] = Some(layout.frame_pointer(0));

    let mut before: Vec<Option<Known>> = vec![None; program.ops.len()];
    let mut worklist: Vec<(usize, Known)> = vec![(0, entry)];
    while let Some((pc, mut known)) = worklist.pop() {
        if let Some(earlier) = before[pc] {
            known = std::array::from_fn(|r| known[r].filter(|_| known[r] == earlier[r]));
        }
        if before[pc].replace(known) == Some(known) {
            continue;
        }
        match program.ops[pc] {
            Op::Alu { op, wide, dst, src } => {
                let dst = usize::from(dst);
                let replaces =
                    matches!(op, Alu::Mov | Alu::Extend8 | Alu::Extend16 | Alu::Extend32);
                let a = if replaces { Some(0) } else { known[dst] };
                let b = match src {
                    Operand::Register(src) => known[usize::from(src)],
                    Operand::Immediate(value) => Some(value as u64),
                };
                known[dst] = a.zip(b).map(|(a, b)| arithmetic(op, wide, a, b));
            }
            Op::Constant { dst, value } => known[usize::from(dst)] = Some(value),
            Op::Swap { dst, .. }
            | Op::Load { dst, .. }
            | Op::Atomic { src: dst, fetch: true, .. } => {
                known[usize::from(dst)] = None;
            }
            Op::CompareExchange { .. } | Op::Builtin(_) => known[0] = None,
            Op::Padding | Op::Store { .. } | Op::Atomic { .. } | Op::Exit => {}
            Op::Jump { target } | Op::Branch { target, .. } => {
                worklist.push((target as usize, known))
            }
            Op::Call { target } => {
                let mut callee = known;
                let frame = program.routine(target as usize).frame;
                callee[usize::from(FRAME_POINTER)] = Some(layout.frame_pointer(frame));
                worklist.push((target as usize, callee));
                known[..6].fill(None);
            }
        }
        if program.ops[pc].falls_through() {
            worklist.push((pc + 1, known));
        }
    }
    before
}
