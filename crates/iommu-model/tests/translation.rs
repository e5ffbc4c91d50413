//! Translation, its checks, and the wait that invalidation owes to commands in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use byway_fmap::{Extent, Extents};
use byway_iommu_model::*;

const DEVICE: DeviceId = DeviceId(1);

fn table() -> Table {
    let extents = [
        Extent { offset: 0, len: 4096, address: 1 << 20, shared: false },
        Extent { offset: 8192, len: 4096, address: 2 << 20, shared: true },
        Extent { offset: 12288, len: 4096, address: 3 << 20, shared: false },
    ];
    Table {
        extents: Extents::default().replace(0..u64::MAX, &extents),
        size: 13000,
        withheld: (0..0).into(),
        writable: true,
    }
}

fn ranges(
    table: &Table,
    range: std::ops::Range<u64>,
    write: bool,
) -> Option<Vec<(Option<u64>, usize)>> {
    let mut seen = Vec::new();
    let total = table.translate(range, write, |range| seen.push((range.address, range.len)))?;
    assert_eq!(total, seen.iter().map(|range| range.1).sum());
    Some(seen)
}

#[test]
fn reads_cross_holes_and_stop_at_the_end_of_the_file() {
    let expected = vec![
        (Some((1 << 20) + 4000), 96),
        (None, 4096),
        (Some(2 << 20), 4096),
        (Some(3 << 20), 712),
    ];
    assert_eq!(ranges(&table(), 4000..20000, false), Some(expected));
    assert_eq!(ranges(&table(), 13000..14000, false), Some(vec![]));
}

#[test]
fn only_private_written_blocks_inside_the_size_are_written() {
    assert_eq!(ranges(&table(), 1..4096, true), Some(vec![(Some((1 << 20) + 1), 4095)]));
    for range in [4095..4097, 8192..8193, 12999..13001] {
        assert_eq!(ranges(&table(), range, true), None);
    }
    assert_eq!(ranges(&Table { writable: false, ..table() }, 0..1, true), None);
}

#[test]
fn contiguous_agrees_with_translate() {
    let edges = [0, 1, 4095, 4096, 8192, 9000, 12288, 12999, 13000, 13001];
    for table in [
        table(),
        Table { withheld: (12288..u64::MAX).into(), ..table() },
        Table { writable: false, ..table() },
    ] {
        for (start, end, write) in edges
            .iter()
            .flat_map(|&start| {
                edges.iter().flat_map(move |&end| [(start, end, false), (start, end, true)])
            })
            .filter(|(start, end, _)| start < end)
        {
            let whole = ranges(&table, start..end, write)
                .filter(|ranges| ranges.len() == 1 && ranges[0].1 as u64 == end - start);
            assert_eq!(table.contiguous(start..end, write), whole.and_then(|ranges| ranges[0].0));
        }
    }
}

#[test]
fn a_withheld_tail_hides_the_size_and_spares_the_rest() {
    let table = Table { withheld: (12288..u64::MAX).into(), ..table() };
    assert_eq!(ranges(&table, 50000..50001, false), None);
    assert_eq!(ranges(&table, 12287..12289, false), None);
    assert!(ranges(&table, 0..12288, false).is_some());
}

#[test]
fn a_window_serves_only_its_client_device_and_rights() {
    let (iommu, mut reader) = (Iommu::default(), Reader::default());
    let open = || iommu.open(Pasid(1), Access::READ, Arc::new(Mapping::new(DEVICE)), ()).unwrap();
    let mut find = |pasid, number, device, access| {
        iommu.window(&reader.enter(), Pasid(pasid), number, device, access).err()
    };
    let number = open();
    assert_eq!(find(1, number, DEVICE, Access::READ), None);
    assert_eq!(find(2, number, DEVICE, Access::READ), Some(Fault::Unmapped));
    assert_eq!(find(1, 0, DEVICE, Access::READ), Some(Fault::Unmapped));
    assert_eq!(find(1, number, DEVICE, Access::WRITE), Some(Fault::Denied));
    assert_eq!(find(1, number, DeviceId(2), Access::READ), Some(Fault::WrongDevice));
    iommu.close(number);
    for _ in 0..2000 {
        let other = open();
        assert_eq!(find(1, number, DEVICE, Access::READ), Some(Fault::Unmapped));
        iommu.close(other);
    }
}

#[test]
fn publishing_waits_for_guards_and_then_for_pins() {
    let (mapping, mut reader, published) =
        (Mapping::new(DEVICE), Reader::default(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let guard = reader.enter();
        let old = mapping.table(&guard);
        scope.spawn(|| {
            mapping.publish(table());
            published.store(true, SeqCst);
        });
        std::thread::sleep(Duration::from_millis(30));
        assert!(!published.load(SeqCst));
        let pin = old.pin();
        drop(guard);
        std::thread::sleep(Duration::from_millis(30));
        assert!(!published.load(SeqCst));
        drop(pin);
    });
    assert_eq!(mapping.table(&reader.enter()).size, 13000);
}

#[test]
fn replacing_leaves_the_wait_for_pins_to_the_retired_table() {
    let (mapping, mut reader) = (Mapping::new(DEVICE), Reader::default());
    let pin = mapping.table(&reader.enter()).pin();
    let retired = mapping.replace(table());
    assert_eq!(mapping.table(&reader.enter()).size, 13000);
    assert!(retired.is_pinned());
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| drop(retired));
        std::thread::sleep(Duration::from_millis(30));
        assert!(!waiter.is_finished());
        drop(pin);
    });
}

#[test]
fn dma_regions_are_checked_and_never_overlap() {
    let (space, mut reader) = (DmaSpace::default(), Reader::default());
    let region = |iovas| DmaRegion { iovas, access: Access::READ, memory: () };
    assert!(space.map(region(4096..8192)).is_ok());
    assert!(space.map(region(0..4097)).is_err());
    assert!(space.map(region(8191..9000)).is_err());
    let mut find = |iova, access| space.translate(&reader.enter(), iova, access).err();
    assert_eq!(find(8191, Access::READ), None);
    assert_eq!(find(8191, Access::WRITE), Some(Fault::Denied));
    assert_eq!(
        (find(4095, Access::READ), find(8192, Access::READ)),
        (Some(Fault::Unmapped), Some(Fault::Unmapped))
    );
    assert_eq!(space.unmap(4096..8192), 1);
    assert_eq!(find(4096, Access::READ), Some(Fault::Unmapped));
}
