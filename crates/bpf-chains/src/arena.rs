//! All the memory that a running program can reach.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Program;

/// The widest access, which may start at the last index that the mask allows.
pub(crate) const WIDEST_ACCESS: usize = 8;

/// A program's constants, variables, stack and context, in one allocation.
///
/// Variables keep their values from one run to the next, until [`Arena::reset`].
pub struct Arena {
    program: Arc<Program>,
    allocation: Vec<u8>,
    /// Where the arena starts in the allocation.
    start: usize,
    /// Where the context is in the allocation.
    context: Range<usize>,
    /// No store since the last reset began above this index.
    pub(crate) highest_store: usize,
}

impl Arena {
    /// Allocates an arena whose context is zero.
    pub fn new(program: &Arc<Program>) -> Self {
        // Cache colouring: arenas that run in turn use the same few offsets, so each starts in
        // another set of the processor's cache.
        static CREATED: AtomicUsize = AtomicUsize::new(0);
        let colour = CREATED.fetch_add(1, Ordering::Relaxed).wrapping_mul(13 * 64) % 4096;
        let layout = &program.layout;
        let mut allocation = vec![0; 64 + colour + layout.mask() + WIDEST_ACCESS];
        let start = allocation.as_ptr().addr().wrapping_neg() % 64 + colour;
        allocation[start..][..layout.initial.len()].copy_from_slice(&layout.initial);
        let context = start + layout.context.start..start + layout.context.end;
        Self { program: program.clone(), allocation, start, context, highest_store: 0 }
    }

    /// The program that this arena was laid out for.
    #[inline]
    pub fn program(&self) -> &Arc<Program> {
        &self.program
    }

    /// The context.
    #[inline]
    pub fn context(&self) -> &[u8] {
        &self.allocation[self.context.clone()]
    }

    /// The context, to fill in before a run.
    #[inline]
    pub fn context_mut(&mut self) -> &mut [u8] {
        &mut self.allocation[self.context.clone()]
    }

    /// The data sections, which [`Program::section`] locates.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.allocation[self.start..][..self.program.layout.initial.len()]
    }

    /// The data sections, to change between runs.
    #[inline]
    pub fn data_mut(&mut self) -> &mut [u8] {
        &mut self.allocation[self.start..][..self.program.layout.initial.len()]
    }

    /// Restores the variables, and zeroes the stack and as much of the context as the program
    /// wrote, or its first `context_bytes` if that is more.
    #[inline]
    pub fn reset(&mut self, context_bytes: usize) {
        let layout = &self.program.layout;
        let bytes = &mut self.allocation[self.start..];
        let variables = layout.writable.start..layout.initial.len();
        if !variables.is_empty() {
            bytes[variables.clone()].copy_from_slice(&layout.initial[variables.clone()]);
        }
        let end = (self.highest_store + WIDEST_ACCESS).max(layout.context.start + context_bytes);
        bytes[variables.end..end.min(layout.context.end)].fill(0);
        self.highest_store = 0;
    }

    /// Lays the arena out for another program, without allocating if it can. The context must be
    /// zero, but for what [`Arena::reset`] clears.
    pub(crate) fn reassign(&mut self, program: &Arc<Program>, context_bytes: usize) {
        if program.layout.mask() != self.program.layout.mask() {
            return *self = Self::new(program);
        }
        self.reset(context_bytes);
        self.data_mut().fill(0);
        let context = &program.layout.context;
        self.context = self.start + context.start..self.start + context.end;
        self.program = program.clone();
        self.data_mut().copy_from_slice(&program.layout.initial);
    }

    /// Every index that `program` can form, and room for an access at the last.
    ///
    /// # Panics
    /// If the arena was laid out for another program.
    #[inline]
    pub(crate) fn bytes_for(&mut self, program: &Arc<Program>) -> &mut [u8] {
        assert!(Arc::ptr_eq(&self.program, program), "the arena belongs to another program");
        &mut self.allocation[self.start..]
    }
}
