//! An engine in safe Rust, for processes that do without a compiler.

use std::ops::Range;
use std::sync::Arc;

use crate::isa::{Alu, BYTES_PER_FUEL, Builtin, Condition, FRAME_POINTER, Op, Operand, Place};
use crate::layout::{ARENA_ADDRESS, Access};
use crate::program::MAX_FRAMES;
use crate::{Arena, Engine, Exit, Fault, FaultKind, Program};

/// Interprets a program. Its results and faults are those of the compiled engine.
pub struct Interpreter(Arc<Program>);

impl Interpreter {
    /// Wraps a program, at no cost.
    pub fn new(program: Arc<Program>) -> Self {
        Self(program)
    }
}

impl Engine for Interpreter {
    fn program(&self) -> &Arc<Program> {
        &self.0
    }

    fn run(&self, arena: &mut Arena, fuel: u32) -> Result<Exit, Fault> {
        let highest_store = arena.highest_store;
        let bytes = arena.bytes_for(&self.0);
        let mut machine =
            Machine { program: &self.0, bytes, highest_store, registers: [0; 16], pc: 0, fuel };
        let outcome = machine.run();
        let (instruction, fuel) = (machine.pc as u32, machine.fuel);
        arena.highest_store = machine.highest_store;
        outcome.map(|value| Exit { value, instruction, fuel }).map_err(|kind| kind.at(instruction))
    }
}

struct Machine<'a> {
    program: &'a Program,
    bytes: &'a mut [u8],
    highest_store: usize,
    /// Sixteen, so that any four bits are an index.
    registers: [u64; 16],
    pc: usize,
    fuel: u32,
}

impl Machine<'_> {
    fn run(&mut self) -> Result<u64, FaultKind> {
        let program = self.program;
        let layout = &program.layout;
        self.set(1, ARENA_ADDRESS + layout.context.start as u64);
        self.set(2, layout.context.len() as u64);
        self.set(FRAME_POINTER, layout.frame_pointer(0));
        // For each call in progress, its instruction and the caller's r6 to r10.
        let mut calls = [(0, [0; 5]); MAX_FRAMES];
        let mut depth = 0;
        loop {
            match program.ops[self.pc] {
                Op::Alu { op, wide, dst, src } => {
                    self.set(dst, arithmetic(op, wide, self.get(dst), self.operand(src)));
                }
                Op::Swap { dst, size, reverse: true } => {
                    self.set(dst, self.get(dst).swap_bytes() >> (64 - 8 * size));
                }
                Op::Swap { dst, size, .. } => self.set(dst, truncate(self.get(dst), size)),
                Op::Constant { dst, value } => {
                    self.set(dst, value);
                    self.pc += 1;
                }
                Op::Padding => {}
                Op::Load { dst, from, signed } => {
                    let index = self.index(from, Access::Load)?;
                    let value = self.load(index, from.size);
                    self.set(dst, if signed { extend(value, from.size) } else { value });
                }
                Op::Store { to, src } => {
                    let value = self.operand(src);
                    self.update(to, |_| value)?;
                }
                Op::Atomic { op, at, src, fetch } => {
                    let value = self.get(src);
                    let old = self.update(at, |old| arithmetic(op, true, old, value))?;
                    if fetch {
                        self.set(src, old);
                    }
                }
                Op::CompareExchange { at, src } => {
                    let (expected, new) = (truncate(self.get(0), at.size), self.get(src));
                    let old = self.update(at, |old| if old == expected { new } else { old })?;
                    self.set(0, old);
                }
                Op::Jump { target } => {
                    self.jump(target as usize)?;
                    continue;
                }
                Op::Branch { condition, wide, dst, src, target } => {
                    if holds(condition, wide, self.get(dst), self.operand(src)) {
                        self.jump(target as usize)?;
                        continue;
                    }
                }
                Op::Call { target } => {
                    let callee = program.routine(target as usize);
                    self.charge_fuel(callee.code.len())?;
                    calls[depth].0 = self.pc;
                    calls[depth].1.copy_from_slice(&self.registers[6..=10]);
                    depth += 1;
                    self.set(FRAME_POINTER, layout.frame_pointer(callee.frame));
                    self.pc = callee.code.start;
                    continue;
                }
                Op::Builtin(builtin) => {
                    let result = self.builtin(builtin)?;
                    self.set(0, result);
                }
                Op::Exit if depth == 0 => return Ok(self.get(0)),
                Op::Exit => {
                    depth -= 1;
                    self.pc = calls[depth].0;
                    self.registers[6..=10].copy_from_slice(&calls[depth].1);
                }
            }
            self.pc += 1;
        }
    }

    fn get(&self, register: u8) -> u64 {
        self.registers[usize::from(register & 0xf)]
    }

    fn set(&mut self, register: u8, value: u64) {
        self.registers[usize::from(register & 0xf)] = value;
    }

    fn operand(&self, operand: Operand) -> u64 {
        match operand {
            Operand::Register(register) => self.get(register),
            Operand::Immediate(value) => value as u64,
        }
    }

    fn charge_fuel(&mut self, fuel: usize) -> Result<(), FaultKind> {
        self.fuel = self.fuel.checked_sub(fuel as u32).ok_or(FaultKind::Fuel)?;
        Ok(())
    }

    fn jump(&mut self, target: usize) -> Result<(), FaultKind> {
        self.charge_fuel((self.pc + 1).saturating_sub(target))?;
        self.pc = target;
        Ok(())
    }

    #[inline]
    fn index(&self, place: Place, access: Access) -> Result<usize, FaultKind> {
        self.program.layout.index(place.address(self.get(place.base)), place.size.into(), access)
    }

    /// The bytes at the address in `register`, for the length in r3.
    fn range(&self, register: u8, access: Access) -> Result<Range<usize>, FaultKind> {
        let (address, len) = (self.get(register), self.get(3));
        let start = if len == 0 { 0 } else { self.program.layout.index(address, len, access)? };
        Ok(start..start + len as usize)
    }

    /// Runs a built-in function, and returns its result.
    fn builtin(&mut self, builtin: Builtin) -> Result<u64, FaultKind> {
        let (first, second) = match builtin {
            Builtin::Move => (self.range(1, Access::Store)?, self.range(2, Access::Load)?),
            Builtin::Set => (self.range(1, Access::Store)?, 0..0),
            Builtin::Compare => (self.range(1, Access::Load)?, self.range(2, Access::Load)?),
            Builtin::Abort => return Err(FaultKind::Abort),
        };
        self.charge_fuel(first.len() / BYTES_PER_FUEL as usize)?;
        if builtin == Builtin::Compare {
            return Ok(self.bytes[first].cmp(&self.bytes[second]) as u64);
        }
        self.highest_store = self.highest_store.max(first.end.saturating_sub(1));
        if builtin == Builtin::Move {
            self.bytes.copy_within(second, first.start);
        } else {
            let byte = self.get(2) as u8;
            self.bytes[first].fill(byte);
        }
        Ok(self.get(1))
    }

    fn word(&mut self, index: usize) -> &mut [u8; 8] {
        self.bytes[index..].first_chunk_mut().expect("an arena ends with room for a whole word")
    }

    fn load(&mut self, index: usize, size: u8) -> u64 {
        truncate(u64::from_le_bytes(*self.word(index)), size)
    }

    /// Replaces the value at `place`, and returns the old one.
    fn update(&mut self, place: Place, new: impl FnOnce(u64) -> u64) -> Result<u64, FaultKind> {
        let index = self.index(place, Access::Store)?;
        self.highest_store = self.highest_store.max(index);
        let word = u64::from_le_bytes(*self.word(index));
        let old = truncate(word, place.size);
        *self.word(index) = (word ^ old | truncate(new(old), place.size)).to_le_bytes();
        Ok(old)
    }
}

fn truncate(value: u64, size: u8) -> u64 {
    value & u64::MAX >> (64 - 8 * size)
}

fn extend(value: u64, size: u8) -> u64 {
    let unused = 64 - 8 * size;
    ((value << unused) as i64 >> unused) as u64
}

/// Both operands at the width of the operation: as unsigned numbers, then as signed ones.
#[inline(always)]
fn widen(wide: bool, a: u64, b: u64) -> (u64, u64, i64, i64) {
    if wide {
        (a, b, a as i64, b as i64)
    } else {
        (truncate(a, 4), truncate(b, 4), extend(a, 4) as i64, extend(b, 4) as i64)
    }
}

#[inline(always)]
pub(crate) fn arithmetic(op: Alu, wide: bool, a: u64, b: u64) -> u64 {
    let (a, b, signed_a, signed_b) = widen(wide, a, b);
    let shift = b & if wide { 63 } else { 31 };
    let result = match op {
        Alu::Add => a.wrapping_add(b),
        Alu::Sub => a.wrapping_sub(b),
        Alu::Mul => a.wrapping_mul(b),
        Alu::Div | Alu::SignedDiv if b == 0 => 0,
        Alu::Mod | Alu::SignedMod if b == 0 => a,
        Alu::Div => a / b,
        Alu::Mod => a % b,
        Alu::SignedDiv => signed_a.wrapping_div(signed_b) as u64,
        Alu::SignedMod => signed_a.wrapping_rem(signed_b) as u64,
        Alu::Or => a | b,
        Alu::And => a & b,
        Alu::Xor => a ^ b,
        Alu::ShiftLeft => a << shift,
        Alu::ShiftRight => a >> shift,
        Alu::SignedShiftRight => (signed_a >> shift) as u64,
        Alu::Neg => a.wrapping_neg(),
        Alu::Mov => b,
        Alu::Extend8 => extend(b, 1),
        Alu::Extend16 => extend(b, 2),
        Alu::Extend32 => extend(b, 4),
    };
    if wide { result } else { truncate(result, 4) }
}

#[inline(always)]
fn holds(condition: Condition, wide: bool, a: u64, b: u64) -> bool {
    let (a, b, signed_a, signed_b) = widen(wide, a, b);
    match condition {
        Condition::Equal => a == b,
        Condition::NotEqual => a != b,
        Condition::Above => a > b,
        Condition::AboveOrEqual => a >= b,
        Condition::Below => a < b,
        Condition::BelowOrEqual => a <= b,
        Condition::Greater => signed_a > signed_b,
        Condition::GreaterOrEqual => signed_a >= signed_b,
        Condition::Less => signed_a < signed_b,
        Condition::LessOrEqual => signed_a <= signed_b,
        Condition::AnyBit => a & b != 0,
    }
}
