//! Validates an image and lays out its memory.
//!
//! Validation is structural and takes linear time. Memory safety and termination come from the
//! engines' checks at run time, so loops and computed addresses need no proof.

use std::ops::Range;
use std::sync::Arc;

use crate::isa::{self, Op};
use crate::{Image, Section};

/// The most instruction slots in a program, which bounds the time to compile it.
pub const MAX_INSTRUCTIONS: usize = 8192;
/// The most stack frames, as in the kernel.
pub(crate) const MAX_FRAMES: usize = 8;
/// The bytes of stack that each function has, as in the kernel.
const FRAME_BYTES: usize = 512;
/// The address at which programs see their arena. Null pointers and small integers fall outside.
pub(crate) const ARENA_ADDRESS: u64 = 0x1000_0000;
const MAX_SECTIONS: usize = 64;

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

/// Where things are in an arena: constants, variables, stack, then the context.
#[derive(Debug)]
pub(crate) struct Layout {
    /// The contents at the start of everything below the stack.
    pub initial: Vec<u8>,
    pub sections: Vec<(String, Range<usize>)>,
    /// What stores may touch.
    pub writable: Range<usize>,
    /// Ends where loads must end.
    pub context: Range<usize>,
}

impl Layout {
    /// Places the sections. The stack and the context wait for `reserve`.
    fn new(sections: &[Section], interface: Interface) -> Result<Self, Invalid> {
        let total: u64 = sections.iter().map(|section| u64::from(section.size)).sum();
        if sections.len() > MAX_SECTIONS || total > interface.max_data_bytes as u64 {
            return Err(Invalid::Data(interface.max_data_bytes));
        }
        let mut placed = vec![(String::new(), 0..0); sections.len()];
        let (mut initial, mut constants_end) = (Vec::new(), 0);
        for read_only in [true, false] {
            for (section, place) in sections.iter().zip(&mut placed) {
                if section.data.len() > section.size as usize {
                    return Err(Invalid::Encoding);
                }
                if section.read_only == read_only {
                    let range = initial.len()..initial.len() + section.size as usize;
                    initial.extend(&section.data);
                    initial.resize(range.end.next_multiple_of(64), 0);
                    *place = (section.name.clone(), range);
                }
            }
            if read_only {
                constants_end = initial.len();
            }
        }
        Ok(Self { initial, sections: placed, writable: constants_end..0, context: 0..0 })
    }

    fn reserve(&mut self, frames: usize, interface: Interface) {
        let start = self.initial.len() + frames * FRAME_BYTES;
        self.context = start..start + interface.context_bytes;
        self.writable.end = start + interface.writable_bytes.min(interface.context_bytes);
    }

    fn address(&self, section: u32, offset: u32) -> Option<u64> {
        let range = match section {
            Image::CONTEXT => &self.context,
            index => &self.sections.get(index as usize)?.1,
        };
        Some(ARENA_ADDRESS + range.start as u64 + u64::from(offset))
    }

    /// Keeps any index inside the arena's allocation, whatever the processor speculates.
    pub fn mask(&self) -> usize {
        self.context.end.next_power_of_two() - 1
    }

    /// The value of r10 in the given frame.
    pub fn frame_pointer(&self, frame: usize) -> u64 {
        ARENA_ADDRESS + (self.context.start - frame * FRAME_BYTES) as u64
    }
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
}

impl Program {
    /// Checks an untrusted image.
    pub fn validate(image: &Image, interface: Interface) -> Result<Arc<Self>, Invalid> {
        if !(1..=MAX_INSTRUCTIONS).contains(&image.code.len()) {
            return Err(Invalid::Length(image.code.len()));
        }
        let mut layout = Layout::new(&image.sections, interface)?;
        // The context lies above the stack, whose size the calls decide: hence two passes.
        let routines = routines(&decode(&image.code, &layout)?)?;
        let frames = routines.iter().map(|routine| routine.frame + 1).max().unwrap_or(1);
        layout.reserve(frames, interface);
        Ok(Arc::new(Self { ops: decode(&image.code, &layout)?, routines, layout }))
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
        let op = isa::decode(code, ops.len(), |section, offset| layout.address(section, offset));
        let op = op.map_err(|reason| refuse(ops.len(), reason))?;
        ops.push(op);
        if let Op::Constant { .. } = op {
            ops.push(Op::Padding);
        }
    }
    Ok(ops)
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
        if !matches!(ops[code.end - 1], Op::Exit | Op::Jump { .. }) {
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
    let mut settled = false;
    while !std::mem::replace(&mut settled, true) {
        for &(pc, target) in &calls {
            let frame = routines[routine_index(&routines, pc)].frame + 1;
            if frame == MAX_FRAMES || target == 0 {
                return Err(refuse(pc, "recurses, or nests calls more than 8 deep"));
            }
            let callee = routine_index(&routines, target);
            if routines[callee].frame < frame {
                routines[callee].frame = frame;
                settled = false;
            }
        }
    }
    Ok(routines)
}
