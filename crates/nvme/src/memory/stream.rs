//! Copying around the processor's cache.

use std::marker::PhantomData;

use super::View;

/// Copies whose stores go around the cache. Other threads may not see them, whatever else is stored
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
            use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
            for line in (0..from.len).step_by(super::LINE) {
                let places = [line, line + 16, line + 32, line + 48];
                // SAFETY: each 16 bytes are inside every range, and aligned in the targets.
                unsafe {
                    let parts = places.map(|at| _mm_loadu_si128(from.as_ptr().add(at).cast()));
                    for to in targets {
                        for (at, part) in places.into_iter().zip(parts) {
                            _mm_stream_si128(to.as_ptr().add(at).cast(), part);
                        }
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
