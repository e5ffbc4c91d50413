//! How either side of a queue pair sleeps without missing the other's work.
//!
//! The sleeper raises its flag, fences, and looks at the ring once more. The other side changes
//! the ring, fences, and looks at the flag. With a sequentially consistent fence on both sides, at
//! least one of them sees the other's store.
//!
//! The flags share one cache line of the host's DMA memory, which the host names in the MPTR field
//! of Create I/O Completion Queue. A host that names none is polled, and always interrupted.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::memory::{LINE, Span, fence};

const DEVICE_ASLEEP: usize = 0;
const HOST_ASLEEP: usize = 4;
const DEVICE_CPU: usize = 8;
const HOST_CPU: usize = 12;
const DELEGATED: usize = 16;

/// A queue pair's flags.
#[derive(Clone, Debug)]
pub struct WakeFlags(Span);

impl WakeFlags {
    /// The size and alignment of the flags.
    pub const LEN: usize = LINE;

    /// Takes [`LEN`](Self::LEN) bytes of zeroed memory.
    pub fn new(memory: Span) -> Self {
        Self(memory)
    }

    /// For the host, after ringing: whether it must kick the device.
    #[inline]
    pub fn device_needs_kick(&self) -> bool {
        self.take(DEVICE_ASLEEP)
    }

    /// For the device, after posting: whether it must interrupt the host.
    #[inline]
    pub fn host_needs_interrupt(&self) -> bool {
        self.take(HOST_ASLEEP)
    }

    /// For the device, which must then look at the doorbell again before it stops polling.
    pub fn device_sleeps(&self) {
        self.raise(DEVICE_ASLEEP);
    }

    /// For the host, which must then look at the completion ring again before it blocks.
    pub fn host_sleeps(&self) {
        self.raise(HOST_ASLEEP);
    }

    /// For the device, on a kick: whether this queue's host sent it. If so the device must poll the
    /// queue again, even if it is empty, since the host will not kick twice for one sleep.
    pub fn device_was_kicked(&self) -> bool {
        self.0.load(DEVICE_ASLEEP, Relaxed) == 0
    }

    /// For the device, when it polls the queue again.
    pub fn device_wakes(&self) {
        self.0.store(DEVICE_ASLEEP, 0, Relaxed);
    }

    /// For the host, when it polls the queue again.
    pub fn host_wakes(&self) {
        self.0.store(HOST_ASLEEP, 0, Relaxed);
    }

    /// Where the poller last ran. A host on that CPU only delays it by spinning.
    #[inline]
    pub fn device_cpu(&self) -> u32 {
        self.0.load(DEVICE_CPU, Relaxed)
    }

    /// Records where the poller runs.
    pub fn set_device_cpu(&self, cpu: u32) {
        self.0.store(DEVICE_CPU, cpu, Relaxed);
    }

    /// Whether the host last kicked or slept on `cpu`. A poller there only delays it by spinning.
    #[inline]
    pub fn host_is_on(&self, cpu: u32) -> bool {
        self.0.load(HOST_CPU, Relaxed) == !cpu
    }

    /// Records where the host runs. The number is inverted, so that zeroed flags name no CPU.
    pub fn set_host_cpu(&self, cpu: u32) {
        self.0.store(HOST_CPU, !cpu, Relaxed);
    }

    /// Whether a worker thread, the daemon's or io_uring's, has one of the queue's commands and may need
    /// the host's CPU.
    #[inline]
    pub fn is_delegated(&self) -> bool {
        self.0.load(DELEGATED, Relaxed) != 0
    }

    /// Records whether a worker thread has one of the queue's commands.
    pub fn set_delegated(&self, delegated: bool) {
        self.0.store(DELEGATED, delegated.into(), Relaxed);
    }

    fn raise(&self, flag: usize) {
        self.0.store(flag, 1, Relaxed);
        fence(SeqCst);
    }

    /// Lowers a raised flag, so that one sleep costs one wake-up.
    #[inline]
    fn take(&self, flag: usize) -> bool {
        fence(SeqCst);
        self.0.load(flag, Relaxed) != 0 && self.0.swap(flag, 0, Relaxed) != 0
    }
}
