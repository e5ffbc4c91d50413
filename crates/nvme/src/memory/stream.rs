//! Copying with non-temporal stores.

use std::marker::PhantomData;

use super::View;

/// Copies whose stores bypass the cache. Other threads may not see them, whatever else is stored
/// or fenced, until the stream is dropped.
#[derive(Debug, Default)]
pub struct Stream(PhantomData<*const ()>);

impl Stream {
    /// Copies `from` to the start of each target, none of which overlaps it. It is read only once.
    #[inline]
    pub fn copy<const N: usize>(&mut self, from: View<'_>, targets: [View<'_>; N]) {
        let targets = targets.map(|to| to.slice(0, from.len));
        #[cfg(target_arch = "x86_64")]
        if targets.iter().all(|to| (to.as_ptr().addr() | to.len).is_multiple_of(super::LINE)) {
            use std::arch::asm;
            use std::arch::x86_64::__m128i;
            for line in (0..from.len).step_by(super::LINE) {
                let (a, b, c, d): (__m128i, __m128i, __m128i, __m128i);
                // SAFETY: the line is inside every range, and aligned in the targets. As in `access`,
                // assembly may race where the intrinsics may not.
                unsafe {
                    asm!(
                        "movups {a}, [{from} + {line}]",
                        "movups {b}, [{from} + {line} + 16]",
                        "movups {c}, [{from} + {line} + 32]",
                        "movups {d}, [{from} + {line} + 48]",
                        from = in(reg) from.as_ptr(), line = in(reg) line,
                        a = out(xmm_reg) a, b = out(xmm_reg) b, c = out(xmm_reg) c, d = out(xmm_reg) d,
                        options(nostack, preserves_flags, readonly),
                    );
                    for to in targets {
                        asm!(
                            "movntps [{to} + {line}], {a}",
                            "movntps [{to} + {line} + 16], {b}",
                            "movntps [{to} + {line} + 32], {c}",
                            "movntps [{to} + {line} + 48], {d}",
                            to = in(reg) to.as_ptr(), line = in(reg) line,
                            a = in(xmm_reg) a, b = in(xmm_reg) b, c = in(xmm_reg) c, d = in(xmm_reg) d,
                            options(nostack, preserves_flags),
                        );
                    }
                }
            }
            return;
        }
        targets.into_iter().fold(from, |from, to| {
            to.copy_from_view(from);
            to
        });
    }
}

impl Drop for Stream {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: every x86-64 processor has the instruction.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_sfence()
        };
    }
}
