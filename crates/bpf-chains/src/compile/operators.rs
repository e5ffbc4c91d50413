//! BPF's arithmetic and comparisons, on two values of one width.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I16, I32};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use cranelift_frontend::FunctionBuilder;

use crate::isa::{Alu, Condition};

pub(super) fn arithmetic(builder: &mut FunctionBuilder<'_>, op: Alu, a: Value, b: Value) -> Value {
    let ins = builder.ins();
    match op {
        Alu::Add => ins.iadd(a, b),
        Alu::Sub => ins.isub(a, b),
        Alu::Mul => ins.imul(a, b),
        Alu::Or => ins.bor(a, b),
        Alu::And => ins.band(a, b),
        Alu::Xor => ins.bxor(a, b),
        // Cranelift masks the count of a shift just as BPF does.
        Alu::ShiftLeft => ins.ishl(a, b),
        Alu::ShiftRight => ins.ushr(a, b),
        Alu::SignedShiftRight => ins.sshr(a, b),
        Alu::Neg => ins.ineg(a),
        Alu::Mov => b,
        Alu::Extend8 => extend(builder, b, I8),
        Alu::Extend16 => extend(builder, b, I16),
        Alu::Extend32 => extend(builder, b, I32),
        Alu::Div | Alu::Mod | Alu::SignedDiv | Alu::SignedMod => divide(builder, op, a, b),
    }
}

fn extend(builder: &mut FunctionBuilder<'_>, value: Value, from: Type) -> Value {
    let to = builder.func.dfg.value_type(value);
    let low = builder.ins().ireduce(from, value);
    builder.ins().sextend(to, low)
}

/// The processor traps on a divisor of 0 and can on one of -1. BPF defines both, so this
/// divides by 1 in their place and corrects the result.
fn divide(builder: &mut FunctionBuilder<'_>, op: Alu, a: Value, b: Value) -> Value {
    let width = builder.func.dfg.value_type(a);
    let [zero, one] = [0, 1].map(|value| builder.ins().iconst(width, value));
    let divisor = builder.ins().select(b, b, one);
    let result = match op {
        Alu::Div => builder.ins().udiv(a, divisor),
        Alu::Mod => builder.ins().urem(a, divisor),
        _ => {
            let unless_minus_one = builder.ins().bnot(b);
            let divisor = builder.ins().select(unless_minus_one, divisor, one);
            if op == Alu::SignedMod {
                builder.ins().srem(a, divisor)
            } else {
                let (quotient, negated) = (builder.ins().sdiv(a, divisor), builder.ins().ineg(a));
                builder.ins().select(unless_minus_one, quotient, negated)
            }
        }
    };
    let by_zero = if matches!(op, Alu::Div | Alu::SignedDiv) { zero } else { a };
    builder.ins().select(b, result, by_zero)
}

pub(super) fn compare(
    builder: &mut FunctionBuilder<'_>,
    condition: Condition,
    a: Value,
    b: Value,
) -> Value {
    let code = match condition {
        Condition::AnyBit => return builder.ins().band(a, b),
        Condition::Equal => IntCC::Equal,
        Condition::NotEqual => IntCC::NotEqual,
        Condition::Above => IntCC::UnsignedGreaterThan,
        Condition::AboveOrEqual => IntCC::UnsignedGreaterThanOrEqual,
        Condition::Below => IntCC::UnsignedLessThan,
        Condition::BelowOrEqual => IntCC::UnsignedLessThanOrEqual,
        Condition::Greater => IntCC::SignedGreaterThan,
        Condition::GreaterOrEqual => IntCC::SignedGreaterThanOrEqual,
        Condition::Less => IntCC::SignedLessThan,
        Condition::LessOrEqual => IntCC::SignedLessThanOrEqual,
    };
    builder.ins().icmp(code, a, b)
}
