//! Pollers that use a file's blocks while the shim withdraws its table and frees them.

use std::sync::Mutex;

use byway_iommu_model::DeviceId;
use byway_models::epoch::Reader;
use byway_models::memory::Span;
use byway_models::table::{Mapping, Table};
use loom::sync::Arc;
use loom::thread;

/// The list of readers is global, so models take turns.
static TURN: Mutex<()> = Mutex::new(());

/// Runs `command` on each of `pollers` threads, with a block that is its alone while the table is
/// direct. Loom reports any use of a block that is not ordered before the block's reuse.
fn revoke_under(pollers: usize, command: fn(&mut Reader, &Mapping, &Span)) {
    let _turn = TURN.lock().unwrap();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(5 - pollers);
    builder.check(move || {
        let mapping = Arc::new(Mapping::new(DeviceId(1)));
        mapping.publish(Table { withheld: (0..0).into(), ..Table::withdrawn() });
        let blocks: Vec<_> = (0..pollers).map(|_| Span::zeroed(4)).collect();
        let readers: Vec<_> = (0..pollers).map(|_| Reader::default()).collect();
        let start = |(mut reader, block): (Reader, Span)| {
            let mapping = Arc::clone(&mapping);
            thread::spawn(move || {
                command(&mut reader, &mapping, &block);
                reader
            })
        };
        let threads: Vec<_> = readers.into_iter().zip(blocks.clone()).map(start).collect();
        mapping.publish(Table::withdrawn());
        blocks.iter().for_each(|block| block.write(0, &2_u32));
        let _readers: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        assert!(blocks.iter().all(|block| block.read::<u32>(0) == 2));
    });
}

fn copy_under_the_guard(reader: &mut Reader, mapping: &Mapping, block: &Span) {
    let guard = reader.enter();
    if !mapping.table(&guard).withholds(&(0..4)) {
        block.write(0, &1_u32);
    }
}

#[test]
fn withdrawal_waits_for_every_batch_that_saw_the_table() {
    revoke_under(1, |reader, mapping, block| {
        copy_under_the_guard(reader, mapping, block);
        copy_under_the_guard(reader, mapping, block);
    });
}

#[test]
fn withdrawal_waits_for_every_poller() {
    revoke_under(2, copy_under_the_guard);
}

#[test]
fn withdrawal_waits_for_a_command_that_outlasts_its_batch() {
    revoke_under(1, |reader, mapping, block| {
        let guard = reader.enter();
        let pinned = mapping.table(&guard).pin();
        drop(guard);
        if !pinned.withholds(&(0..4)) {
            block.write(0, &1_u32);
        }
    });
}
