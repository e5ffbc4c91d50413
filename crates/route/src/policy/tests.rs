use super::*;

const MIB: u64 = 1 << 20;
const RAM: Facts = Facts {
    is_in_memory: true,
    size: 64 * MIB,
    allocated: 64 * MIB,
    fits_in_memory: true,
    fits_in_cache: false,
    has_spare_cpu: true,
};
const ON_DISK: Facts = Facts { is_in_memory: false, ..RAM };
const BUSY: Facts = Facts { has_spare_cpu: false, ..RAM };

/// An operation, and its time on the local route and on the direct one.
#[derive(Clone, Copy)]
struct Step(Operation, u64, u64);

fn step(kind: Kind, local: u64, direct: u64) -> Step {
    Step(Operation::new(kind, 0, if kind == Kind::Sync { 0 } else { 4096 }), local, direct)
}

fn append() -> Step {
    Step(Operation::new(Kind::Write, u64::MAX, 100), 800, 15_000)
}

fn deep(Step(operation, local, direct): Step) -> Step {
    Step(Operation { depth: 32, ..operation }, local, direct)
}

/// A file whose operations take the times that they state.
struct Simulation {
    policy: Policy,
    facts: Facts,
    now: u64,
    /// What the clock would show had the file stayed local.
    baseline: u64,
    pause: u64,
    /// Whether each write takes new blocks.
    fills_holes: bool,
    moves: u32,
    random: u32,
}

impl Simulation {
    fn new(facts: Facts) -> Self {
        let policy = Policy::new(0, false);
        Self {
            policy,
            facts,
            now: 0,
            baseline: 0,
            pause: 0,
            fills_holes: false,
            moves: 0,
            random: 1,
        }
    }

    fn attached(facts: Facts, cached: u64) -> Self {
        let mut simulation = Self::new(facts);
        simulation.policy.note_direct(facts, cached);
        simulation
    }

    /// Repeats `steps` for as long as the local route would take `millis`. Returns whether the file
    /// ends up direct.
    fn run(&mut self, steps: &[Step], millis: u64) -> bool {
        let until = self.baseline + millis * 1_000_000;
        for Step(operation, local, direct) in steps.iter().cycle().copied() {
            if self.baseline > until {
                break;
            }
            let (start, is_direct) = (self.now + self.pause, self.policy.is_direct);
            self.now = start + if is_direct { direct } else { local };
            self.baseline += self.pause + local;
            if self.fills_holes && operation.kind == Kind::Write {
                self.facts.allocated += operation.len as u64;
            }
            self.random = self.random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let was_relayed = is_direct && operation.offset == u64::MAX;
            let end =
                start + (self.now - start) * if is_direct { operation.depth as u64 } else { 1 };
            if self.random >> 27 < operation.sampling_rate()
                && self.policy.record(Sample { operation, start, end, was_relayed })
            {
                match self.policy.review(self.now, Some(self.facts)) {
                    Decision::Stay => continue,
                    Decision::Direct | Decision::Reserve => {
                        self.policy.note_direct(self.facts, self.facts.size)
                    }
                    Decision::Local { .. } => self.policy.note_local(),
                }
                self.moves += 1;
                self.now += MOVE as u64 + self.policy.cost_to_read(self.facts.size) as u64 / 2;
            }
        }
        self.policy.is_direct
    }

    fn speed(&self) -> f64 {
        self.baseline as f64 / self.now as f64
    }
}

#[test]
fn what_the_page_cache_does_well_stays_local() {
    let commit = step(Kind::Sync, 60_000, 75_000);
    for (facts, steps) in [
        (RAM, &[step(Kind::Read, 700, 1200)][..]),
        (RAM, &[append()]),
        (RAM, &[append(), commit]),
        (BUSY, &[step(Kind::Write, 1100, 6000)]),
        (ON_DISK, &[step(Kind::Write, 1100, 40_000), commit]),
        (ON_DISK, &[step(Kind::Read, 5_000_000, 5_000_000)]),
    ] {
        let mut file = Simulation::new(facts);
        file.run(steps, 2000);
        assert_eq!(file.moves, 0, "{:?} with {facts:?}", steps[0].0);
    }
}

#[test]
fn holes_keep_a_file_local_only_while_writes_land_in_them() {
    let write = step(Kind::Write, 2500, 17_000);
    let commit = [step(Kind::Write, 1100, 600), step(Kind::Sync, 40_000, 500)];
    let sparse = Facts { size: 8192 * MIB, allocated: MIB, ..RAM };
    let mut file = Simulation { fills_holes: true, ..Simulation::new(sparse) };
    assert!(!file.run(&[write], 2000) && !file.run(&commit, 2000) && file.moves == 0);
    file.fills_holes = false;
    assert!(file.run(&commit, 30_000) && file.moves == 1);
}

#[test]
fn a_gain_is_found_and_kept() {
    let commit = [step(Kind::Write, 1100, 600), step(Kind::Sync, 40_000, 500)];
    for (facts, steps, speed) in [
        (RAM, &[step(Kind::Write, 1300, 600)][..], 1.5),
        (RAM, &commit, 10.0),
        (BUSY, &commit, 10.0),
        (BUSY, &[commit[0], step(Kind::Sync, 6_000_000, 10_000)], 2.0),
        (RAM, &[step(Kind::Chain, 3000, 1100)], 2.0),
        (RAM, &[deep(step(Kind::Read, 700, 300))], 1.7),
        (Facts { fits_in_memory: false, ..ON_DISK }, &[deep(step(Kind::Read, 90_000, 6000))], 4.0),
    ] {
        let mut file = Simulation::new(facts);
        assert!(file.run(steps, 10_000) && file.moves == 1, "{:?}: {}", steps[0].0, file.moves);
        assert!(file.speed() > speed, "{:?}: {}", steps[0].0, file.speed());
    }
}

#[test]
fn scattered_overwrites_are_not_taken_for_writes_into_holes() {
    let at = |offset| Step(Operation::new(Kind::Write, offset, 4096), 1300, 600);
    let mut file = Simulation::new(RAM);
    assert!(file.run(&[at(60 * MIB), at(MIB), at(30 * MIB)], 1000));
}

#[test]
fn steady_reads_earn_the_read_cache_and_keep_it_while_it_fills() {
    for facts in [RAM, ON_DISK, BUSY] {
        let mut file = Simulation::new(Facts { fits_in_cache: true, ..facts });
        let miss = [step(Kind::Read, 700, 7000)];
        assert!((0..800).any(|_| file.run(&miss, 1)) && file.policy.awaits_cache(), "{facts:?}");
        assert!(file.run(&miss, 5));
        file.policy.note_hits(1_000_000);
        assert!(!file.policy.awaits_cache() && !file.run(&miss, 50), "{facts:?}");
    }
}

#[test]
fn the_read_caches_own_fill_does_not_take_a_file_local() {
    let facts = Facts { fits_in_cache: true, ..RAM };
    let update = [step(Kind::Read, 700, 3000), step(Kind::Write, 2000, 3000)];
    let mut file = Simulation::new(facts);
    assert!((0..800).any(|_| file.run(&update, 1)));
    file.facts.has_spare_cpu = false;
    assert!(file.run(&update, 30) && !file.policy.is_crowded());
    // With no more misses, it has ended.
    assert!(!file.run(&update[1..], 50) && file.moves == 2);
}

#[test]
fn relayed_reads_do_not_wait_for_the_read_cache() {
    let mut file = Simulation::new(Facts { fits_in_cache: true, ..RAM });
    let read = step(Kind::Read, 700, 3000);
    assert!((0..800).any(|_| file.run(&[read], 1)));
    let relayed =
        Sample { operation: read.0, start: file.now, end: file.now + 3000, was_relayed: true };
    for _ in 0..60 {
        file.policy.record(relayed);
    }
    assert_eq!(file.policy.review(file.now, Some(RAM)), Decision::Local { refill: false });
}

#[test]
fn a_saving_that_the_program_would_not_notice_moves_nothing() {
    let mut file = Simulation { pause: 50_000, ..Simulation::new(RAM) };
    assert!(!file.run(&[step(Kind::Write, 1300, 600)], 60_000) && file.moves == 0);
}

#[test]
fn one_preempted_operation_moves_nothing() {
    let mut file = Simulation::new(Facts { size: 4096, allocated: 4096, ..RAM });
    let mut steps = vec![step(Kind::Read, 700, 1200); 5000];
    steps.push(step(Kind::Read, 4_000_000, 4_000_000));
    assert!(!file.run(&steps, 10_000) && file.moves == 0);
}

#[test]
fn a_file_returns_when_its_use_or_the_machine_changes() {
    let write = step(Kind::Write, 1300, 600);
    for (facts, later) in [(RAM, step(Kind::Read, 700, 1500)), (RAM, append()), (BUSY, write)] {
        let mut file = Simulation::new(RAM);
        assert!(file.run(&[write], 500));
        file.facts = facts;
        assert!(!file.run(&[later], 100), "{:?}", later.0);
    }
}

#[test]
fn a_busy_machines_first_relayed_sync_does_not_undo_a_move() {
    let mut file = Simulation::new(Facts { size: 4096, allocated: 4096, ..BUSY });
    let sync = step(Kind::Sync, 40_000, 500);
    assert!((0..800).any(|_| file.run(&[step(Kind::Write, 1100, 600), sync], 1)));
    let end = file.now + 4_000_000;
    file.policy.record(Sample { operation: sync.0, start: file.now, end, was_relayed: true });
    assert_eq!(file.policy.review(end, Some(file.facts)), Decision::Stay);
}

#[test]
fn a_wrong_estimate_costs_little() {
    for millis in [100, 300, 1000, 10_000] {
        let mut file = Simulation::new(RAM);
        file.run(&[step(Kind::Write, 1300, 3000)], millis);
        assert!(file.speed() > 0.88, "{} after {millis} ms", file.speed());
    }
}

#[test]
fn a_file_that_closes_just_after_its_move_has_lost_less_than_a_tenth() {
    let commit = [step(Kind::Write, 1100, 600), step(Kind::Sync, 40_000, 500)];
    for size in [MIB / 16, MIB, 64 * MIB] {
        for steps in [&commit[..], &[step(Kind::Read, 500, 150)]] {
            let facts = Facts { size, allocated: size, fits_in_cache: true, ..RAM };
            let mut file = Simulation::new(facts);
            assert!((0..1000).any(|_| file.run(steps, 1)), "{size}");
            let loss = file.policy.worst_loss() as f64 / file.baseline as f64;
            assert!(loss < 0.1, "{size}, {:?}: {loss}", steps[0].0);
        }
    }
}

#[test]
fn waits_for_the_lease_take_a_file_local() {
    let write = [step(Kind::Write, 1300, 600)];
    let mut file = Simulation::attached(RAM, 0);
    assert!(file.run(&write, 20));
    for _ in 0..50 {
        file.policy.note_wait(2_000_000);
        file.run(&write, 1);
    }
    assert_eq!((file.policy.is_direct, file.policy.doublings), (false, 1));
}

#[test]
fn a_recall_does_not_undo_a_return() {
    let write = [step(Kind::Write, 1300, 600)];
    let mut file = Simulation::new(RAM);
    assert!(!file.run(&write, 20) && file.policy.would_gain());
    file.policy.note_direct(RAM, 0);
    file.policy.note_local();
    assert!(!file.run(&write, 20) && !file.policy.would_gain());
    assert!(!file.run(&write, 400) && file.policy.would_gain());
}

#[test]
fn a_queue_leaves_a_disk_for_a_warm_cache_but_not_for_one_that_is_too_small() {
    let read = [deep(step(Kind::Read, 700, 6000))];
    assert!(!Simulation::attached(ON_DISK, ON_DISK.size).run(&read, 1));
    assert!(Simulation::attached(Facts { fits_in_memory: false, ..ON_DISK }, 0).run(&read, 100));
}

#[test]
fn a_file_that_prefers_direct_leaves_only_for_a_run_of_growing_writes() {
    let mut file = Simulation { policy: Policy::new(0, true), ..Simulation::new(ON_DISK) };
    file.policy.note_direct(ON_DISK, 0);
    let slow = step(Kind::Read, 700, 40_000);
    assert!(file.run(&[slow], 10) && file.run(&[slow, slow, append()], 5) && file.moves == 0);
    assert!(!file.run(&[append()], 5));
    assert!(file.run(&[slow], 1));
}
