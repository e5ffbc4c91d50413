//! Translates a validated program into one Cranelift function.
//!
//! Local calls become jumps. The caller's registers and the return address are kept in the native frame,
//! out of the program's reach.

mod memory;

use std::collections::BTreeMap;
use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, Function, InstBuilder, MemFlagsData, StackSlot, StackSlotData, StackSlotKind,
    Type, Value,
};
use cranelift_codegen::isa::TargetIsa;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Switch, Variable};

use super::constants::{self, Known};
use super::native::State;
use super::operators::{arithmetic, compare};
use crate::isa::{FRAME_POINTER, Op, Operand};
use crate::layout::{ARENA_ADDRESS, Access};
use crate::program::{MAX_FRAMES, Routine};
use crate::{FaultKind, Program};

/// What a call saves: r6 to r9, then the number of the call among those to the same function.
const SAVED_WORDS: usize = 5;

/// Accesses are in bounds by the time they happen, but may be unaligned.
const ACCESS: MemFlagsData = MemFlagsData::new().with_notrap();

struct Translator<'a> {
    program: &'a Program,
    builder: FunctionBuilder<'a>,
    registers: [Variable; 10],
    fuel: Variable,
    highest_store: Variable,
    /// The highest index of any store whose address is a constant.
    highest_constant_store: u64,
    known: Vec<Option<Known>>,
    arena: Value,
    saved: StackSlot,
    /// Takes r0 and the ending, and leaves the function.
    leave: Block,
    /// The block that starts at each instruction that is jumped to.
    blocks: BTreeMap<usize, Block>,
    /// For each function's first instruction, the blocks that its calls return to.
    returns: BTreeMap<usize, Vec<Block>>,
    /// The function being translated, and the instruction.
    routine: &'a Routine,
    pc: usize,
}

/// Builds a function of type [`Entry`](super::native::Entry).
pub(super) fn function(program: &Program, isa: &dyn TargetIsa) -> Function {
    let mut function = Function::new();
    function.signature.call_conv = isa.default_call_conv();
    function.signature.params = vec![AbiParam::new(I64); 2];
    function.signature.returns = vec![AbiParam::new(I64)];
    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(&mut function, &mut context);

    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let (arena, state) = (builder.block_params(entry)[0], builder.block_params(entry)[1]);
    let saved_bytes = (MAX_FRAMES * SAVED_WORDS * 8) as u32;
    let saved = StackSlotData::new(StackSlotKind::ExplicitSlot, saved_bytes, 3);
    let mut translator = Translator {
        program,
        registers: std::array::from_fn(|_| builder.declare_var(I64)),
        fuel: builder.declare_var(I64),
        highest_store: builder.declare_var(I64),
        highest_constant_store: 0,
        known: constants::analyse(program),
        arena,
        saved: builder.create_sized_stack_slot(saved),
        leave: builder.create_block(),
        blocks: BTreeMap::new(),
        returns: BTreeMap::new(),
        routine: &program.routines[0],
        pc: 0,
        builder,
    };
    translator.enter(state);
    // Callers come before their callees, so that a function's exit knows every return address.
    let mut routines: Vec<_> = program.routines.iter().collect();
    routines.sort_by_key(|routine| routine.frame);
    routines.into_iter().for_each(|routine| translator.routine(routine));
    translator.leave(state);
    translator.builder.seal_all_blocks();
    translator.builder.finalize(isa.frontend_config());
    function
}

fn integer(size: u8) -> Type {
    Type::int_with_byte_size(size.into()).expect("sizes are 1, 2, 4 or 8")
}

impl<'a> Translator<'a> {
    /// The variables that live in [`State`] between runs, with their offsets.
    fn state_fields(&self) -> [(Variable, i32); 2] {
        [
            (self.fuel, offset_of!(State, fuel) as i32),
            (self.highest_store, offset_of!(State, highest_store) as i32),
        ]
    }

    fn enter(&mut self, state: Value) {
        let context = &self.program.layout.context;
        for register in 0..FRAME_POINTER {
            let value = self.constant(match register {
                1 => ARENA_ADDRESS + context.start as u64,
                2 => context.len() as u64,
                _ => 0,
            });
            self.set(register, value);
        }
        for (variable, offset) in self.state_fields() {
            let value = self.builder.ins().load(I64, ACCESS, state, offset);
            self.builder.def_var(variable, value);
        }
        let first = self.block_at(0);
        self.builder.ins().jump(first, &[]);
    }

    fn leave(&mut self, state: Value) {
        let [result, ending] = [(); 2].map(|()| self.builder.append_block_param(self.leave, I64));
        self.builder.switch_to_block(self.leave);
        let constant = self.constant(self.highest_constant_store);
        self.note_store(constant);
        for (variable, offset) in self.state_fields() {
            let value = self.builder.use_var(variable);
            self.builder.ins().store(ACCESS, value, state, offset);
        }
        self.builder.ins().store(ACCESS, ending, state, offset_of!(State, ending) as i32);
        self.builder.ins().return_(&[result]);
    }

    fn routine(&mut self, routine: &'a Routine) {
        let returns = self.returns.remove(&routine.code.start).unwrap_or_default();
        if routine.frame > 0 && returns.is_empty() {
            return; // Only dead code calls it.
        }
        self.routine = routine;
        for op in &self.program.ops[routine.code.clone()] {
            if let Op::Jump { target } | Op::Branch { target, .. } = *op {
                self.block_at(target as usize);
            }
        }
        let epilogue = self.builder.create_block();
        let mut falls_through = false;
        for pc in routine.code.clone() {
            self.pc = pc;
            match self.blocks.get(&pc) {
                Some(&block) => {
                    if falls_through {
                        self.builder.ins().jump(block, &[]);
                    }
                    self.builder.switch_to_block(block);
                }
                None if falls_through => {}
                None => continue,
            }
            let op = self.program.ops[pc];
            self.instruction(op, epilogue);
            falls_through = op.falls_through();
        }
        self.epilogue(epilogue, &returns);
    }

    fn instruction(&mut self, op: Op, epilogue: Block) {
        match op {
            Op::Alu { op, wide, dst, src } => {
                let (a, b) = self.operands(wide, dst, src);
                let result = arithmetic(&mut self.builder, op, a, b);
                self.set(dst, result);
            }
            Op::Swap { dst, size, reverse } => {
                let value = self.narrow(Operand::Register(dst), integer(size));
                let value = if reverse { self.builder.ins().bswap(value) } else { value };
                self.set(dst, value);
            }
            Op::Constant { dst, value } => {
                let value = self.constant(value);
                self.set(dst, value);
            }
            Op::Padding => {}
            Op::Load { dst, from, signed } => {
                let pointer = self.pointer(from, Access::Load);
                let value = self.builder.ins().load(integer(from.size), ACCESS, pointer, 0);
                let value = if signed { self.builder.ins().sextend(I64, value) } else { value };
                self.set(dst, value);
            }
            Op::Store { to, src } => {
                let pointer = self.pointer(to, Access::Store);
                let value = self.narrow(src, integer(to.size));
                self.builder.ins().store(ACCESS, value, pointer, 0);
            }
            Op::Atomic { op, at, src, fetch } => {
                let old = self.update(at, src, |this, old, value| {
                    arithmetic(&mut this.builder, op, old, value)
                });
                if fetch {
                    self.set(src, old);
                }
            }
            Op::CompareExchange { at, src } => {
                let expected = self.narrow(Operand::Register(0), integer(at.size));
                let old = self.update(at, src, |this, old, value| {
                    let equal = this.builder.ins().icmp(IntCC::Equal, old, expected);
                    this.builder.ins().select(equal, value, old)
                });
                self.set(0, old);
            }
            Op::Jump { target } => self.jump(target as usize),
            Op::Branch { condition, wide, dst, src, target } => {
                let (a, b) = self.operands(wide, dst, src);
                let holds = compare(&mut self.builder, condition, a, b);
                let (taken, next) = (self.builder.create_block(), self.builder.create_block());
                self.builder.ins().brif(holds, taken, &[], next, &[]);
                self.continue_in(taken);
                self.jump(target as usize);
                self.continue_in(next);
            }
            Op::Call { target } => self.call(self.program.routine(target as usize)),
            Op::Builtin(builtin) => self.builtin(builtin),
            Op::Exit if self.routine.frame == 0 => {
                let result = self.get(0);
                self.end(result, 0);
            }
            Op::Exit => {
                self.builder.ins().jump(epilogue, &[]);
            }
        }
    }

    fn constant(&mut self, value: u64) -> Value {
        self.builder.ins().iconst(I64, value as i64)
    }

    fn known(&self, register: u8) -> Option<u64> {
        match register {
            FRAME_POINTER => Some(self.program.layout.frame_pointer(self.routine.frame)),
            _ => self.known[self.pc]?[usize::from(register)],
        }
    }

    fn get(&mut self, register: u8) -> Value {
        match self.known(register) {
            Some(value) => self.constant(value),
            None => self.builder.use_var(self.registers[usize::from(register)]),
        }
    }

    /// Sets a register, clearing the bits above a narrow value.
    fn set(&mut self, register: u8, mut value: Value) {
        if self.builder.func.dfg.value_type(value) != I64 {
            value = self.builder.ins().uextend(I64, value);
        }
        self.builder.def_var(self.registers[usize::from(register)], value);
    }

    fn narrow(&mut self, operand: Operand, to: Type) -> Value {
        let register = match operand {
            Operand::Register(register) => register,
            Operand::Immediate(value) => return self.narrow_constant(value as u64, to),
        };
        if let Some(value) = self.known(register) {
            return self.narrow_constant(value, to);
        }
        let value = self.get(register);
        if to == I64 { value } else { self.builder.ins().ireduce(to, value) }
    }

    fn narrow_constant(&mut self, value: u64, to: Type) -> Value {
        self.builder.ins().iconst(to, (value & u64::MAX >> (64 - to.bits())) as i64)
    }

    fn operands(&mut self, wide: bool, dst: u8, src: Operand) -> (Value, Value) {
        let width = if wide { I64 } else { I32 };
        (self.narrow(Operand::Register(dst), width), self.narrow(src, width))
    }

    fn add(&mut self, value: Value, constant: i64) -> Value {
        if constant == 0 {
            return value;
        }
        let constant = self.constant(constant as u64);
        self.builder.ins().iadd(value, constant)
    }

    fn block_at(&mut self, pc: usize) -> Block {
        *self.blocks.entry(pc).or_insert_with(|| self.builder.create_block())
    }

    /// Moves on to a block whose one predecessor is complete.
    fn continue_in(&mut self, block: Block) {
        self.builder.seal_block(block);
        self.builder.switch_to_block(block);
    }

    fn end(&mut self, result: Value, fault: u8) {
        let ending = self.constant((self.pc as u64) << 8 | u64::from(fault));
        self.builder.ins().jump(self.leave, &[result.into(), ending.into()]);
    }

    fn fault(&mut self, kind: FaultKind) {
        let result = self.constant(0);
        self.end(result, kind as u8);
    }

    fn fault_if(&mut self, condition: Value, kind: FaultKind) {
        let (fault, next) = (self.builder.create_block(), self.builder.create_block());
        self.builder.set_cold_block(fault);
        self.builder.ins().brif(condition, fault, &[], next, &[]);
        self.continue_in(fault);
        self.fault(kind);
        self.continue_in(next);
    }

    fn charge_fuel(&mut self, cost: Value) {
        let fuel = self.builder.use_var(self.fuel);
        let fuel = self.builder.ins().isub(fuel, cost);
        self.builder.def_var(self.fuel, fuel);
        let zero = self.constant(0);
        let exhausted = self.builder.ins().icmp(IntCC::SignedLessThan, fuel, zero);
        self.fault_if(exhausted, FaultKind::Fuel);
    }

    fn jump(&mut self, target: usize) {
        if target <= self.pc {
            let cost = self.constant((self.pc + 1 - target) as u64);
            self.charge_fuel(cost);
        }
        let block = self.block_at(target);
        self.builder.ins().jump(block, &[]);
    }

    /// The address of a word that calls to `routine` save.
    fn saved(&mut self, routine: &Routine, word: usize) -> Value {
        let offset = (routine.frame * SAVED_WORDS + word) * 8;
        self.builder.ins().stack_addr(I64, self.saved, offset as i32)
    }

    fn call(&mut self, callee: &Routine) {
        let cost = self.constant(callee.code.len() as u64);
        self.charge_fuel(cost);
        let back = self.builder.create_block();
        let returns = self.returns.entry(callee.code.start).or_default();
        let number = returns.len() as u64;
        returns.push(back);
        let words = [self.get(6), self.get(7), self.get(8), self.get(9), self.constant(number)];
        for (word, value) in words.into_iter().enumerate() {
            let address = self.saved(callee, word);
            self.builder.ins().store(ACCESS, value, address, 0);
        }
        let entry = self.block_at(callee.code.start);
        self.builder.ins().jump(entry, &[]);

        self.builder.switch_to_block(back);
        for (word, register) in (6..FRAME_POINTER).enumerate() {
            let address = self.saved(callee, word);
            let value = self.builder.ins().load(I64, ACCESS, address, 0);
            self.set(register, value);
        }
    }

    /// Returns from the current function to whichever call entered it.
    fn epilogue(&mut self, block: Block, returns: &[Block]) {
        let Some((&last, others)) = returns.split_last() else { return };
        self.builder.switch_to_block(block);
        let address = self.saved(self.routine, SAVED_WORDS - 1);
        let number = self.builder.ins().load(I32, ACCESS, address, 0);
        let mut switch = Switch::new();
        for (number, &back) in others.iter().enumerate() {
            switch.set_entry(number as u128, back);
        }
        switch.emit(&mut self.builder, number, last);
    }
}
