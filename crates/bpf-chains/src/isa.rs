//! Decodes the BPF instruction set (RFC 9669) into the form that the engines run.

/// The frame pointer, which programs may read but not write.
pub(crate) const FRAME_POINTER: u8 = 10;
/// The opcode of a call.
pub(crate) const CALL: u8 = 0x85;
/// The source field of a call to a function of the program, `BPF_PSEUDO_CALL`.
pub(crate) const LOCAL_CALL: u8 = 1;
/// The source field of a call to a [`Builtin`], `BPF_PSEUDO_KFUNC_CALL`.
const BUILTIN_CALL: u8 = 2;
/// The opcode that loads a 64-bit constant, and takes two slots.
pub(crate) const LOAD_CONSTANT: u8 = 0x18;
/// The source field of a constant that is an address in a section, `BPF_PSEUDO_MAP_VALUE`.
pub(crate) const SECTION_ADDRESS: u8 = 2;
/// The bytes that a [`Builtin`] handles for the fuel of one instruction.
pub(crate) const BYTES_PER_FUEL: u64 = 8;

/// A function that the engines provide. It has C's arguments in r1 to r3 and changes only r0.
/// With a length of zero it checks no address.
#[derive(Clone, Copy, Debug, PartialEq, zerocopy::TryFromBytes)]
#[repr(i32)]
pub(crate) enum Builtin {
    /// `memmove`, which also serves as `memcpy`.
    Move = 1,
    /// `memset`.
    Set,
    /// `memcmp`, which returns -1, 0 or 1.
    Compare,
    /// `abort`.
    Abort,
}

#[cfg(feature = "link")]
impl Builtin {
    /// The instruction that calls it.
    pub fn call(self) -> Slot {
        Slot { opcode: CALL, dst: 0, src: BUILTIN_CALL, offset: 0, imm: self as i32 }
    }
}

/// The second operand of an instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    Register(u8),
    /// Sign-extended to the width of the operation.
    Immediate(i32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Alu {
    Add,
    Sub,
    Mul,
    Div,
    SignedDiv,
    Mod,
    SignedMod,
    Or,
    And,
    Xor,
    ShiftLeft,
    ShiftRight,
    SignedShiftRight,
    Neg,
    Mov,
    Extend8,
    Extend16,
    Extend32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Condition {
    Equal,
    NotEqual,
    Above,
    AboveOrEqual,
    Below,
    BelowOrEqual,
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
    AnyBit,
}

/// `size` bytes at the address in register `base` plus `offset`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub base: u8,
    pub offset: i16,
    pub size: u8,
}

impl Place {
    /// Its address, given its base register's value.
    #[inline]
    pub fn address(self, base: u64) -> u64 {
        base.wrapping_add_signed(self.offset.into())
    }
}

/// One instruction. `wide` operations use 64 bits; the others use 32 and clear the rest.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Alu {
        op: Alu,
        wide: bool,
        dst: u8,
        src: Operand,
    },
    /// Keeps the low `size` bytes, in reverse order if asked.
    Swap {
        dst: u8,
        size: u8,
        reverse: bool,
    },
    /// Takes two slots, of which the second decodes as `Padding`.
    Constant {
        dst: u8,
        value: u64,
    },
    Padding,
    Load {
        dst: u8,
        from: Place,
        signed: bool,
    },
    Store {
        to: Place,
        src: Operand,
    },
    /// An arena has one thread, so atomics are plain reads and writes. Exchange is `Alu::Mov`.
    Atomic {
        op: Alu,
        at: Place,
        src: u8,
        fetch: bool,
    },
    CompareExchange {
        at: Place,
        src: u8,
    },
    Jump {
        target: u32,
    },
    Branch {
        condition: Condition,
        wide: bool,
        dst: u8,
        src: Operand,
        target: u32,
    },
    Call {
        target: u32,
    },
    Builtin(Builtin),
    Exit,
}

impl Op {
    /// Whether it uses r10 as a value, and not only as the base of an access.
    pub fn copies_frame_pointer(self) -> bool {
        const R10: Operand = Operand::Register(FRAME_POINTER);
        matches!(self, Self::Alu { src: R10, .. } | Self::Store { src: R10, .. })
    }

    /// Whether the next instruction can follow this one.
    pub fn falls_through(self) -> bool {
        !matches!(self, Self::Jump { .. } | Self::Exit | Self::Builtin(Builtin::Abort))
    }
}

/// Why an instruction was refused.
pub(crate) type Refusal = &'static str;

const UNKNOWN: Refusal = "is not a BPF instruction";

/// The fields of one 8-byte slot (section 3.1).
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub opcode: u8,
    pub dst: u8,
    pub src: u8,
    pub offset: i16,
    pub imm: i32,
}

impl Slot {
    pub fn new(word: u64) -> Self {
        Self {
            opcode: word as u8,
            dst: (word >> 8) as u8 & 0xf,
            src: (word >> 12) as u8 & 0xf,
            offset: (word >> 16) as i16,
            imm: (word >> 32) as i32,
        }
    }

    #[cfg(feature = "link")]
    pub fn encode(self) -> u64 {
        u64::from(self.opcode)
            | u64::from(self.src << 4 | self.dst) << 8
            | u64::from(self.offset as u16) << 16
            | u64::from(self.imm as u32) << 32
    }

    fn operand(self) -> Operand {
        if self.opcode & 0x08 == 0 {
            Operand::Immediate(self.imm)
        } else {
            Operand::Register(self.src)
        }
    }

    fn place(self, base: u8) -> Place {
        let size = [4, 2, 1, 8][usize::from(self.opcode >> 3 & 3)];
        Place { base, offset: self.offset, size }
    }
}

fn writable(register: u8) -> Result<u8, Refusal> {
    if register == FRAME_POINTER { Err("writes the frame pointer") } else { Ok(register) }
}

/// Decodes the instruction at `pc`. `resolve` gives the address of a data section.
pub(crate) fn decode(
    code: &[u64],
    pc: usize,
    resolve: impl Fn(u32) -> Option<u64>,
) -> Result<Op, Refusal> {
    let slot = Slot::new(code[pc]);
    if slot.dst > FRAME_POINTER || slot.src > FRAME_POINTER {
        return Err("names a register that does not exist");
    }
    let mode = slot.opcode & 0xe0;
    match (slot.opcode & 7, mode) {
        (0, _) if slot.opcode == LOAD_CONSTANT => {
            let next = code.get(pc + 1).filter(|next| **next as u32 == 0);
            let high = (next.ok_or("lacks its second half")? >> 32) as u32;
            let value = match slot.src {
                0 => u64::from(high) << 32 | u64::from(slot.imm as u32),
                SECTION_ADDRESS => resolve(slot.imm as u32)
                    .ok_or("refers to data that does not exist")?
                    .wrapping_add_signed((high as i32).into()),
                _ => return Err("takes the address of a map or a function"),
            };
            Ok(Op::Constant { dst: writable(slot.dst)?, value })
        }
        (1, 0x60 | 0x80) if slot.opcode != 0x99 => {
            let from = slot.place(slot.src);
            Ok(Op::Load { dst: writable(slot.dst)?, from, signed: mode == 0x80 })
        }
        (2, 0x60) => Ok(Op::Store { to: slot.place(slot.dst), src: Operand::Immediate(slot.imm) }),
        (3, 0x60) => Ok(Op::Store { to: slot.place(slot.dst), src: Operand::Register(slot.src) }),
        (3, 0xc0) => atomic(slot),
        (4 | 7, _) => arithmetic(slot),
        (5 | 6, _) => jump(slot, pc, code.len()),
        _ => Err(UNKNOWN),
    }
}

/// Sections 4.1 and 4.2.
fn arithmetic(slot: Slot) -> Result<Op, Refusal> {
    let wide = slot.opcode & 7 == 7;
    let by_register = slot.opcode & 0x08 != 0;
    let dst = writable(slot.dst)?;
    let op = match (slot.opcode >> 4, slot.offset) {
        (0x0, 0) => Alu::Add,
        (0x1, 0) => Alu::Sub,
        (0x2, 0) => Alu::Mul,
        (0x3, 0) => Alu::Div,
        (0x3, 1) => Alu::SignedDiv,
        (0x4, 0) => Alu::Or,
        (0x5, 0) => Alu::And,
        (0x6, 0) => Alu::ShiftLeft,
        (0x7, 0) => Alu::ShiftRight,
        (0x8, 0) if !by_register => Alu::Neg,
        (0x9, 0) => Alu::Mod,
        (0x9, 1) => Alu::SignedMod,
        (0xa, 0) => Alu::Xor,
        (0xb, 0) => Alu::Mov,
        (0xb, 8) if by_register => Alu::Extend8,
        (0xb, 16) if by_register => Alu::Extend16,
        (0xb, 32) if by_register && wide => Alu::Extend32,
        (0xc, 0) => Alu::SignedShiftRight,
        (0xd, 0) if matches!(slot.imm, 16 | 32 | 64) && !(wide && by_register) => {
            return Ok(Op::Swap { dst, size: slot.imm as u8 / 8, reverse: wide || by_register });
        }
        _ => return Err(UNKNOWN),
    };
    Ok(Op::Alu { op, wide, dst, src: slot.operand() })
}

/// Section 4.3.
fn jump(slot: Slot, pc: usize, len: usize) -> Result<Op, Refusal> {
    let target = |distance: i32| {
        let target = (pc + 1).checked_add_signed(distance as isize).filter(|&to| to < len);
        target.map(|to| to as u32).ok_or("jumps out of the program")
    };
    let condition = match (slot.opcode >> 4, slot.opcode & 0xf) {
        (0x0, 5) => return Ok(Op::Jump { target: target(slot.offset.into())? }),
        (0x0, 6) => return Ok(Op::Jump { target: target(slot.imm)? }),
        (0x8, 5) if slot.src == LOCAL_CALL => return Ok(Op::Call { target: target(slot.imm)? }),
        (0x8, 5) if slot.src == BUILTIN_CALL => {
            let builtin = zerocopy::try_transmute!(slot.imm).map(Op::Builtin);
            return builtin.map_err(|_| "calls a built-in function that does not exist");
        }
        (0x8, 5) => return Err("calls a helper function, and there are none"),
        (0x8, 0xd) => return Err("calls through a pointer"),
        (0x9, 5) => return Ok(Op::Exit),
        (0x1, _) => Condition::Equal,
        (0x2, _) => Condition::Above,
        (0x3, _) => Condition::AboveOrEqual,
        (0x4, _) => Condition::AnyBit,
        (0x5, _) => Condition::NotEqual,
        (0x6, _) => Condition::Greater,
        (0x7, _) => Condition::GreaterOrEqual,
        (0xa, _) => Condition::Below,
        (0xb, _) => Condition::BelowOrEqual,
        (0xc, _) => Condition::Less,
        (0xd, _) => Condition::LessOrEqual,
        _ => return Err(UNKNOWN),
    };
    let (wide, target) = (slot.opcode & 7 == 5, target(slot.offset.into())?);
    Ok(Op::Branch { condition, wide, dst: slot.dst, src: slot.operand(), target })
}

/// Section 5.3.
fn atomic(slot: Slot) -> Result<Op, Refusal> {
    let (at, fetch) = (slot.place(slot.dst), slot.imm & 1 != 0);
    let op = match slot.imm {
        _ if at.size < 4 => return Err(UNKNOWN),
        0x00 | 0x01 => Alu::Add,
        0x40 | 0x41 => Alu::Or,
        0x50 | 0x51 => Alu::And,
        0xa0 | 0xa1 => Alu::Xor,
        0xe1 => Alu::Mov,
        0xf1 => return Ok(Op::CompareExchange { at, src: slot.src }),
        _ => return Err(UNKNOWN),
    };
    let src = if fetch { writable(slot.src)? } else { slot.src };
    Ok(Op::Atomic { op, at, src, fetch })
}
