//! The driver against a mock of a controller's registers and admin queue, in simulated time.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use byway_nvme::ring::{DeviceCq, DeviceSq};

use super::*;

const IOVA: u64 = 1 << 32;
const SECOND: Duration = Duration::from_secs(1);
/// NVM commands, a CAP.TO of 10 s, and 1,024 entries.
const CAP: u64 = 1 << 37 | 20 << 24 | 1023;
const HAS_CRTO: u64 = 1 << 59;

/// How a controller behaves. The default follows NVMe 1.4, and has only namespace 1.
struct Model {
    ids: (u16, u16),
    cap: u64,
    crto: u32,
    version: u32,
    /// The bits of CNS that it looks at.
    cns_mask: u32,
    namespace: u32,
    /// From setting CC.EN to CSTS.RDY.
    start_time: Duration,
    /// For how long after a function reset it must get no access, and after CC.EN is cleared no read of CSTS.
    quiet_after_reset: Duration,
    quiet_after_disable: Duration,
    /// It fails to start unless the admin submission queue is a multiple of this many entries.
    admin_multiple: u32,
    /// Whether earlier software has just set CC.EN.
    is_starting: bool,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            ids: (0x1b36, 0x0010),
            cap: CAP,
            crto: 0,
            version: 0x1_0400,
            cns_mask: 0xff,
            namespace: 1,
            start_time: SECOND / 10,
            quiet_after_reset: Duration::ZERO,
            quiet_after_disable: Duration::ZERO,
            admin_multiple: 1,
            is_starting: false,
        }
    }
}

struct Mock {
    model: Model,
    bar: Span,
    memory: Option<Span>,
    admin: RefCell<Option<(DeviceSq, DeviceCq)>>,
    now: Cell<Instant>,
    reset_at: Instant,
    /// When CC was last written, if ever.
    configured_at: Cell<Option<Instant>>,
    /// Whether it ignores CC until the function is reset.
    is_hung: bool,
}

impl Mock {
    fn register(&self, register: u64) -> u32 {
        self.bar.view().read(register as usize)
    }

    fn since_configured(&self) -> Duration {
        self.configured_at.get().map_or(Duration::MAX, |at| self.now() - at)
    }

    fn status(&self) -> u32 {
        if self.register(reg::CC) & reg::CC_ENABLE == 0 {
            assert!(
                self.since_configured() >= self.model.quiet_after_disable,
                "CSTS read too soon"
            );
            0
        } else if !((self.register(reg::AQA) & 0xfff) + 1).is_multiple_of(self.model.admin_multiple)
        {
            reg::CSTS_FATAL
        } else {
            u32::from(self.since_configured() >= self.model.start_time)
        }
    }

    fn dma(&self, iova: u64, len: usize) -> Span {
        self.memory.as_ref().unwrap().slice((iova - IOVA) as usize, len)
    }

    fn execute(&self, command: &Command) -> (Status, u64) {
        match command.opcode {
            admin::SET_FEATURES => return (Status::SUCCESS, 0x7_0007),
            admin::CREATE_CQ | admin::CREATE_SQ if command.cdw10 >> 16 == 0 => {
                return (Status::INVALID_QUEUE_SIZE, 0);
            }
            admin::IDENTIFY => {}
            _ => return (Status::SUCCESS, 0),
        }
        let page = self.dma(command.dptr[0], PAGE);
        page.view().zero();
        match (command.cdw10 & self.model.cns_mask, command.nsid) {
            (1, _) => page.view().write(516, &4_u32),
            (2, _) => page.view().write(0, &self.model.namespace),
            (0, nsid) if nsid == self.model.namespace => {
                page.view().write(0, &[1000_u64; 2]);
                page.view().write(130, &9_u8);
            }
            // Controllers answer for an inactive namespace in either way.
            (0, 1 | 3) => {}
            _ => return (Status::INVALID_NAMESPACE, 0),
        }
        (Status::SUCCESS, 0)
    }
}

impl Function for Mock {
    fn ids(&self) -> (u16, u16) {
        self.model.ids
    }

    fn read(&self, register: u64) -> u32 {
        assert!(self.now() - self.reset_at >= self.model.quiet_after_reset, "read too soon");
        match register {
            0 | 4 => (self.model.cap >> (8 * register)) as u32,
            reg::VS => self.model.version,
            reg::CSTS => self.status(),
            reg::CRTO if self.model.cap & HAS_CRTO == 0 => panic!("CRTO is reserved"),
            reg::CRTO => self.model.crto,
            _ => self.register(register),
        }
    }

    fn write(&self, register: u64, value: u32) {
        if self.is_hung {
            return;
        }
        if register == reg::CC {
            let was_enabled = self.register(reg::CC) & reg::CC_ENABLE != 0;
            assert!(!was_enabled || self.status() != 0, "CC written while the controller starts");
            self.configured_at.set(Some(self.now()));
            *self.admin.borrow_mut() = (value & reg::CC_ENABLE != 0).then(|| {
                let entries = (self.register(reg::AQA) & 0xfff) as usize + 1;
                let ring = |base: u64, entry| {
                    self.dma(self.bar.view().read(base as usize), entries * entry)
                };
                let sq = DeviceSq::new(0, ring(reg::ASQ, 64), self.bar.slice(0x1000, 4));
                (sq, DeviceCq::new(ring(reg::ACQ, 16), self.bar.slice(0x1004, 4)))
            });
        }
        self.bar.view().write(register as usize, &value);
    }

    fn map_bar(&self, _len: usize) -> io::Result<Span> {
        Ok(self.bar.clone())
    }

    fn bar_offset(&self) -> u64 {
        0
    }

    fn map(&mut self, memory: Span) -> io::Result<u64> {
        self.memory = Some(memory);
        Ok(IOVA)
    }

    fn enable(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn reset(&mut self) {
        self.bar.view().zero();
        (self.reset_at, self.is_hung, self.admin) = (self.now(), false, None.into());
    }

    fn now(&self) -> Instant {
        self.now.get()
    }

    /// The admin queue runs while the driver sleeps. A sleep takes 10 ms at least, to keep tests short.
    fn sleep(&self, time: Duration) {
        self.now.set(self.now() + time.max(SECOND / 100));
        let Some((sq, cq)) = &mut *self.admin.borrow_mut() else { return };
        while cq.room(sq.pending().unwrap()).unwrap() > 0 {
            let command = sq.take();
            let (status, result) = self.execute(&command);
            cq.reserve();
            cq.post(0, sq.head(), command.cid, status, result);
        }
    }
}

fn open(model: Model) -> io::Result<Controller<Mock>> {
    let (bar, now) = (Span::from(SharedMemory::private(2 * PAGE)?), Instant::now());
    bar.view().write(reg::CC as usize, &u32::from(model.is_starting));
    let mock = Mock {
        configured_at: model.is_starting.then_some(now).into(),
        model,
        bar,
        memory: None,
        admin: None.into(),
        now: now.into(),
        reset_at: now,
        is_hung: false,
    };
    Controller::open(mock, SECOND)
}

/// Starts the controller, makes a queue, and resets it through CC and then through the function.
fn works(model: Model) -> Limits {
    let mut controller = open(model).unwrap();
    controller.create_queue(1, IOVA, false).unwrap();
    controller.reset().unwrap();
    controller.function.is_hung = true;
    controller.reset().unwrap();
    assert_eq!((controller.limits.sectors, controller.function.is_hung), (1000, false));
    controller.limits
}

#[test]
fn a_controller_with_no_quirk_gets_no_delay() {
    let controller = open(Model::default()).unwrap();
    assert!(controller.function.now() - controller.function.reset_at < SECOND);
    assert_eq!((controller.queues, works(Model::default()).queue_entries), (8, MAX_ENTRIES));
}

#[test]
fn controllers_that_need_a_delay_get_it() {
    let quiet_after_disable = Duration::from_millis(2300);
    works(Model { ids: (0x144d, 0xa822), quiet_after_disable, ..Model::default() });
    works(Model { ids: (0x8086, 0x0953), quiet_after_reset: 2 * SECOND, ..Model::default() });
}

#[test]
fn a_controller_that_is_starting_is_left_to_finish() {
    works(Model { is_starting: true, start_time: 3 * SECOND, ..Model::default() });
}

#[test]
fn the_admin_submission_queue_fills_whole_pages() {
    works(Model { admin_multiple: 64, ..Model::default() });
}

#[test]
fn a_namespace_is_found_without_the_active_list() {
    let plain = Model::default().ids;
    for (ids, version) in [(plain, 0x1_0000), (plain, 0x1_0100), ((0x1d1d, 0x1f1f), 0x1_0200)] {
        for namespace in [1, 3] {
            let model = Model { ids, version, namespace, cns_mask: 1, ..Model::default() };
            assert_eq!(works(model).namespace, namespace);
        }
    }
    let empty = Model { version: 0x1_0000, namespace: 9, cns_mask: 1, ..Model::default() };
    assert!(open(empty).is_err_and(|error| error.to_string().contains("no namespace")));
}

#[test]
fn starting_may_take_the_longer_of_crto_and_cap_to() {
    let cap = CAP | HAS_CRTO;
    works(Model { cap, crto: 400, start_time: 190 * SECOND, ..Model::default() });
    works(Model { cap, crto: 0, start_time: 9 * SECOND, ..Model::default() });
    // The upper half is CRIMT, for a mode that the driver does not choose.
    let late = Model { cap, crto: 999 << 16 | 400, start_time: 210 * SECOND, ..Model::default() };
    assert!(open(late).is_err());
}

#[test]
fn queues_have_a_size_that_the_controller_can_use() {
    let entries = |ids, mqes: u64| {
        works(Model { ids, cap: CAP & !0xffff | mqes, ..Model::default() }).queue_entries
    };
    assert_eq!(entries((0x144d, 0xa821), 0), 64);
    assert_eq!(entries((0x1b36, 0x0010), 15), 16);
    assert_eq!(entries((0x106b, 0x2001), 1023), 2);
}
