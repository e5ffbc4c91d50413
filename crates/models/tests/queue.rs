//! A host and a device on one queue pair.

use byway_models::memory::Span;
use byway_models::ring::{DeviceCq, DeviceSq, HostQueue};
use byway_models::wake::WakeFlags;
use byway_nvme::spec::{Command, Status};
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

fn explore(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

/// The device's end, and a data word per command that the host fills and the device doubles.
struct Device {
    sq: DeviceSq,
    cq: DeviceCq,
    data: Span,
}

impl Device {
    fn has_work(&mut self) -> bool {
        self.cq.room(self.sq.pending().unwrap()).unwrap() > 0
    }

    fn serve_one(&mut self) {
        self.cq.reserve();
        let cid = self.sq.take().cid;
        let at = usize::from(cid) * 4;
        self.data.write(at, &(self.data.read::<u32>(at) * 2));
        self.cq.post(1, self.sq.head(), cid, Status::SUCCESS, cid.into());
    }
}

struct Host {
    queue: HostQueue,
    data: Span,
}

impl Host {
    fn send(&mut self, cid: u16) {
        self.data.write(usize::from(cid) * 4, &(u32::from(cid) + 100));
        self.queue.push(&Command { cid, ..Command::default() });
        self.queue.ring();
    }

    fn receive(&mut self, cid: u16) {
        let completion = self.queue.pop().expect("a completion");
        assert_eq!((completion.cid, completion.result), (cid, cid.into()));
        assert_eq!(self.data.read::<u32>(usize::from(cid) * 4), 2 * (u32::from(cid) + 100));
    }
}

fn pair(entries: usize) -> (Host, Device) {
    let [sq, cq, tail, head, data] = [entries * 64, entries * 16, 4, 4, 16].map(Span::zeroed);
    let queue = HostQueue::new(sq.clone(), cq.clone(), tail.clone(), head.clone());
    let (sq, cq) = (DeviceSq::new(1, sq, tail), DeviceCq::new(cq, head));
    (Host { queue, data: data.clone() }, Device { sq, cq, data })
}

fn run_polled(entries: usize, commands: u16) {
    let (mut host, mut device) = pair(entries);
    let poller = thread::spawn(move || {
        for _ in 0..commands {
            while !device.has_work() {
                thread::yield_now();
            }
            device.serve_one();
        }
    });
    let mut unsent = 0..commands;
    for cid in 0..commands {
        while !host.queue.is_full()
            && let Some(next) = unsent.next()
        {
            host.send(next);
        }
        while !host.queue.is_ready() {
            thread::yield_now();
        }
        host.receive(cid);
    }
    poller.join().unwrap();
}

#[test]
fn the_smallest_ring_wraps_without_a_race() {
    explore(3, || run_polled(2, 3));
}

#[test]
fn overlapping_commands_complete_once_and_in_order() {
    explore(2, || run_polled(3, 4));
}

/// An eventfd. Loom reports a wait that nothing ends as a deadlock.
#[derive(Clone, Default)]
struct Event(Arc<(Mutex<bool>, Condvar)>);

impl Event {
    fn signal(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_one();
    }

    fn wait(&self) {
        let mut signalled = self.0.0.lock().unwrap();
        while !std::mem::take(&mut *signalled) {
            signalled = self.0.1.wait(signalled).unwrap();
        }
    }
}

#[test]
fn neither_side_sleeps_through_the_others_work() {
    explore(3, || {
        let (mut host, mut device) = pair(2);
        let flags = WakeFlags::new(Span::zeroed(WakeFlags::LEN));
        let (kick, interrupt) = (Event::default(), Event::default());
        let theirs = (flags.clone(), kick.clone(), interrupt.clone());
        let poller = thread::spawn(move || {
            let (flags, kick, interrupt) = theirs;
            for _ in 0..2 {
                while !device.has_work() {
                    flags.device_sleeps();
                    if !device.has_work() {
                        kick.wait();
                    }
                    flags.device_wakes();
                }
                device.serve_one();
                if flags.host_needs_interrupt() {
                    interrupt.signal();
                }
            }
        });
        for cid in 0..2 {
            host.send(cid);
            if flags.device_needs_kick() {
                kick.signal();
            }
            while !host.queue.is_ready() {
                flags.host_sleeps();
                if !host.queue.is_ready() {
                    interrupt.wait();
                }
                flags.host_wakes();
            }
            host.receive(cid);
        }
        poller.join().unwrap();
    });
}
