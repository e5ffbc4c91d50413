//! Validates an image and lays out its memory.
//!
//! Validation is structural and takes linear time. Memory safety and termination come from the
//! engines' checks at run time, so loops and computed addresses need no proof.

use std::ops::Range;
use std::sync::Arc;

use crate::Image;
use crate::isa::{self, Alu, FRAME_POINTER, Op, Operand};
use crate::layout::{FRAME_BYTES, Layout, MAX_SECTIONS};

/// The most instruction slots in a program, which bounds the time to compile it.
pub const MAX_INSTRUCTIONS: usize = 8192;
/// The most stack frames, as in the kernel.
pub(crate) const MAX_FRAMES: usize = 8;

/// What a kind of program is given to work on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interface {
    /// The size of the context in bytes. At entry r1 is its address and r2 its size.
    pub context_bytes: usize,
    /// How many of its first bytes the program may write.
    pub writable_bytes: usize,
    /// The most bytes of constants and global variables.
    pub max_data_bytes: usize,
}

/// Why an image was refused.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Invalid {
    /// The bytes are not an image.
    #[error("the program is not encoded correctly")]
    Encoding,
    /// There are no instructions, or too many.
    #[error("the program has {0} instructions; the limit is 1 to {MAX_INSTRUCTIONS}")]
    Length(usize),
    /// There is more data than the interface allows.
    #[error("the program has over {0} bytes or {MAX_SECTIONS} sections of constants and variables")]
    Data(usize),
    /// One instruction is at fault.
    #[error("instruction {instruction} {reason}")]
    Instruction {
        /// Its slot in the linked program.
        instruction: u32,
        /// What is wrong with it.
        reason: &'static str,
    },
}

/// One function of a program.
#[derive(Clone, Debug)]
pub(crate) struct Routine {
    pub code: Range<usize>,
    /// The longest chain of calls that leads here. There is no recursion, so a function can
    /// always use the same frame, and its stack addresses are constants.
    pub frame: usize,
}

/// A validated program, which any [`Engine`](crate::Engine) can run safely.
#[derive(Debug)]
pub struct Program {
    pub(crate) ops: Vec<Op>,
    pub(crate) routines: Vec<Routine>,
    pub(crate) layout: Layout,
    /// Whether any initial value is an address.
    #[cfg(feature = "kernel")]
    pub(crate) has_pointers: bool,
}

impl Program {
    /// Checks an untrusted image.
    pub fn validate(image: &Image, interface: Interface) -> Result<Arc<Self>, Invalid> {
        if !(1..=MAX_INSTRUCTIONS).contains(&image.code.len()) {
            return Err(Invalid::Length(image.code.len()));
        }
        let mut layout = Layout::new(&image.sections, interface)?;
        // The context lies above the stack, whose size the calls decide: hence two passes.
        let ops = decode(&image.code, &layout)?;
        check_frame_offsets(&ops)?;
        let routines = routines(&ops)?;
        let frames = routines.iter().map(|routine| routine.frame + 1).max().unwrap_or(1);
        let escapes = |routine: &&Routine| {
            ops[routine.code.clone()].iter().any(|op| op.copies_frame_pointer())
        };
        let first_escaping = routines.iter().filter(escapes).map(|routine| routine.frame).min();
        layout.add_stack(frames, first_escaping, interface);
        layout.relocate(&image.sections).ok_or(Invalid::Encoding)?;
        Ok(Arc::new(Self {
            ops: decode(&image.code, &layout)?,
            routines,
            layout,
            #[cfg(feature = "kernel")]
            has_pointers: image.sections.iter().any(|section| !section.pointers.is_empty()),
        }))
    }

    /// The number of instruction slots.
    pub fn instructions(&self) -> usize {
        self.ops.len()
    }

    /// The number of functions, the entry point included.
    pub fn functions(&self) -> usize {
        self.routines.len()
    }

    /// Where the named data section lies in [`Arena::data`](crate::Arena::data).
    pub fn section(&self, name: &str) -> Option<Range<usize>> {
        self.layout.sections.iter().find(|(own, _)| own == name).map(|(_, range)| range.clone())
    }

    /// The function that holds an instruction.
    pub(crate) fn routine(&self, pc: usize) -> &Routine {
        &self.routines[routine_index(&self.routines, pc)]
    }
}

fn refuse(pc: usize, reason: &'static str) -> Invalid {
    Invalid::Instruction { instruction: pc as u32, reason }
}

fn routine_index(routines: &[Routine], pc: usize) -> usize {
    routines.partition_point(|routine| routine.code.end <= pc)
}

fn decode(code: &[u64], layout: &Layout) -> Result<Vec<Op>, Invalid> {
    let mut ops = Vec::with_capacity(code.len());
    while ops.len() < code.len() {
        let op = isa::decode(code, ops.len(), |section| layout.section_address(section));
        let op = op.map_err(|reason| refuse(ops.len(), reason))?;
        ops.push(op);
        if let Op::Constant { .. } = op {
            ops.push(Op::Padding);
        }
    }
    Ok(ops)
}

/// Refuses an offset from r10 that is below the frame: one in an access, or one that is added to a
/// copy of r10 by the next instruction.
fn check_frame_offsets(ops: &[Op]) -> Result<(), Invalid> {
    for (pc, op) in ops.iter().enumerate() {
        let offset = match (*op, ops.get(pc + 1)) {
            (
                Op::Load { from: at, .. }
                | Op::Store { to: at, .. }
                | Op::Atomic { at, .. }
                | Op::CompareExchange { at, .. },
                _,
            ) if at.base == FRAME_POINTER => at.offset.into(),
            (
                Op::Alu { op: Alu::Mov, dst: copy, src: Operand::Register(FRAME_POINTER), .. },
                Some(&Op::Alu { op: Alu::Add, dst, src: Operand::Immediate(offset), .. }),
            ) if dst == copy => offset,
            _ => continue,
        };
        if offset < -(FRAME_BYTES as i32) {
            return Err(refuse(
                pc,
                "overruns a stack frame of 512 bytes; make large arrays static",
            ));
        }
    }
    Ok(())
}

/// Splits the program at the targets of calls, and checks that control stays inside each part.
fn routines(ops: &[Op]) -> Result<Vec<Routine>, Invalid> {
    let call = |(pc, op): (usize, &Op)| match *op {
        Op::Call { target } => Some((pc, target as usize)),
        _ => None,
    };
    let calls: Vec<_> = ops.iter().enumerate().filter_map(call).collect();
    let mut bounds: Vec<_> = calls.iter().map(|call| call.1).chain([0, ops.len()]).collect();
    bounds.sort_unstable();
    bounds.dedup();
    let mut routines: Vec<_> =
        bounds.windows(2).map(|pair| Routine { code: pair[0]..pair[1], frame: 0 }).collect();

    for Routine { code, .. } in &routines {
        if ops[code.end - 1].falls_through() {
            return Err(refuse(code.end - 1, "runs past the end of its function"));
        }
        for pc in code.clone() {
            if let Op::Jump { target } | Op::Branch { target, .. } = ops[pc] {
                if !code.contains(&(target as usize)) {
                    return Err(refuse(pc, "jumps out of its function"));
                }
                if let Op::Padding = ops[target as usize] {
                    return Err(refuse(pc, "jumps into the middle of an instruction"));
                }
            }
        }
    }

    // Each round deepens some frame, and recursion deepens without end.
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for &(pc, target) in &calls {
            let frame = routines[routine_index(&routines, pc)].frame + 1;
            if frame == MAX_FRAMES || target == 0 {
                return Err(refuse(pc, "recurses, or nests calls more than 8 deep"));
            }
            let callee = routine_index(&routines, target);
            if routines[callee].frame < frame {
                routines[callee].frame = frame;
                changed = true;
            }
        }
    }
    Ok(routines)
}
