//! Loads, stores and the built-in memory functions, with the checks of `Layout::index`.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{AbiParam, InstBuilder, Signature, Value};

use super::{ACCESS, Translator, integer};
use crate::FaultKind;
use crate::compile::native::{self, MemoryFunction};
use crate::isa::{BYTES_PER_FUEL, Builtin, Operand, Place};
use crate::layout::{ARENA_ADDRESS, Access, FRAME_BYTES, TAG_SHIFT};

impl Translator<'_> {
    /// A native pointer to `place`. The run ends unless the program may access all of it.
    pub(super) fn pointer(&mut self, place: Place, access: Access) -> Value {
        let layout = &self.program.layout;
        if let Some(base) = self.known(place.base)
            && let Ok(index) = layout.index(place.address(base), place.size.into(), access)
        {
            if access == Access::Store {
                self.highest_constant_store = self.highest_constant_store.max(index as u64);
            }
            return self.add(self.arena, index as i64);
        }
        let base = self.get(place.base);
        let last = self.constant((layout.bounds(access).len() - usize::from(place.size)) as u64);
        let index = self.checked_index(base, place.offset, last, access);
        if access == Access::Store {
            self.note_store(index);
        }
        self.builder.ins().iadd(self.arena, index)
    }

    /// The masked index of `base + offset`. The run ends unless that is at most `last` bytes from
    /// the start of the bounds for `access`.
    fn checked_index(&mut self, base: Value, offset: i16, last: Value, access: Access) -> Value {
        let layout = &self.program.layout;
        let (mut untagged, mut offset, mut tag) = (base, i64::from(offset), None);
        if layout.tags_frames {
            let address = self.add(base, std::mem::take(&mut offset));
            untagged = self.and(address, layout.address_bits());
            tag = (access == Access::Store).then(|| self.shift_right(address, TAG_SHIFT));
        }
        let index = self.add(untagged, offset - ARENA_ADDRESS as i64);
        let within = self.add(index, -(layout.bounds(access).start as i64));
        self.fault_if_above(within, last, access.fault());
        if let Some(tag) = tag {
            let frame = self.shift_right(index, FRAME_BYTES.ilog2());
            self.fault_if_above(tag, frame, FaultKind::Stack);
        }
        self.and(index, layout.mask() as u64)
    }

    /// Records in `highest_store` that a store starts at `index`.
    pub(super) fn note_store(&mut self, index: Value) {
        let highest = self.builder.use_var(self.highest_store);
        let highest = self.builder.ins().umax(highest, index);
        self.builder.def_var(self.highest_store, highest);
    }

    /// Replaces the value at `place` with `new` of it and register `src`, and returns the old one.
    pub(super) fn update(
        &mut self,
        place: Place,
        src: u8,
        new: impl FnOnce(&mut Self, Value, Value) -> Value,
    ) -> Value {
        let (pointer, width) = (self.pointer(place, Access::Store), integer(place.size));
        let old = self.builder.ins().load(width, ACCESS, pointer, 0);
        let value = self.narrow(Operand::Register(src), width);
        let new = new(self, old, value);
        self.builder.ins().store(ACCESS, new, pointer, 0);
        old
    }

    pub(super) fn builtin(&mut self, builtin: Builtin) {
        let (function, access): (MemoryFunction, _) = match builtin {
            Builtin::Move => (native::memmove, Access::Store),
            Builtin::Set => (native::memset, Access::Store),
            Builtin::Compare => (native::memcmp, Access::Load),
            Builtin::Abort => return self.fault(FaultKind::Abort),
        };
        let (first, mut second, mut len) = (self.get(1), self.get(2), self.get(3));
        let result = if builtin == Builtin::Compare { self.constant(0) } else { first };
        self.set(0, result);
        let (nonempty, done) = (self.builder.create_block(), self.builder.create_block());
        self.builder.ins().brif(len, nonempty, &[], done, &[]);
        self.continue_in(nonempty);

        let index = self.checked_range(first, &mut len, access);
        if builtin != Builtin::Set {
            let index = self.checked_range(second, &mut len, Access::Load);
            second = self.builder.ins().iadd(self.arena, index);
        }
        let cost = self.shift_right(len, BYTES_PER_FUEL.ilog2());
        self.charge_fuel(cost);
        if access == Access::Store {
            let end = self.builder.ins().iadd(index, len);
            let last = self.add(end, -1);
            self.note_store(last);
        }
        let first = self.builder.ins().iadd(self.arena, index);
        let result = self.call_native(function, [first, second, len]);
        if builtin == Builtin::Compare {
            self.set(0, result);
        }
        self.builder.ins().jump(done, &[]);
        self.builder.switch_to_block(done);
    }

    /// The masked index of `len` bytes at `address`. `len` is clamped to the arena's allocation,
    /// which changes it only after a mispredicted check.
    fn checked_range(&mut self, address: Value, len: &mut Value, access: Access) -> Value {
        let layout = &self.program.layout;
        let most = self.constant(layout.bounds(access).len() as u64);
        self.fault_if_above(*len, most, access.fault());
        let last = self.builder.ins().isub(most, *len);
        let index = self.checked_index(address, 0, last, access);
        let allocated = self.constant(layout.mask() as u64 + 1);
        let room = self.builder.ins().isub(allocated, index);
        *len = self.builder.ins().umin(*len, room);
        index
    }

    fn call_native(&mut self, function: MemoryFunction, arguments: [Value; 3]) -> Value {
        let signature = self.builder.import_signature(Signature {
            params: vec![AbiParam::new(I64); 3],
            returns: vec![AbiParam::new(I64)],
            call_conv: self.builder.func.signature.call_conv,
        });
        let function = self.constant(function as usize as u64);
        let call = self.builder.ins().call_indirect(signature, function, &arguments);
        self.builder.inst_results(call)[0]
    }

    fn fault_if_above(&mut self, value: Value, limit: Value, kind: FaultKind) {
        let is_above = self.builder.ins().icmp(IntCC::UnsignedGreaterThan, value, limit);
        self.fault_if(is_above, kind);
    }

    fn and(&mut self, value: Value, bits: u64) -> Value {
        let bits = self.constant(bits);
        self.builder.ins().band(value, bits)
    }

    fn shift_right(&mut self, value: Value, count: u32) -> Value {
        let count = self.constant(count.into());
        self.builder.ins().ushr(value, count)
    }
}
