use std::os::unix::fs::FileExt;

use rustix::io::{Errno, ReadWriteFlags};

use super::*;

fn contents(view: View<'_>) -> Vec<u8> {
    let mut bytes = vec![0; view.len()];
    view.copy_to(&mut bytes);
    bytes
}

fn round_trip<const N: usize>() {
    let (memory, value) =
        (SharedMemory::private(256).unwrap(), std::array::from_fn(|at| at as u8 + 1));
    for offset in 0..9 {
        memory.view().zero();
        memory.view().write::<[u8; N]>(offset, &value);
        let expected = [&vec![0; offset][..], &value, &vec![0; 256 - offset - N]].concat();
        assert_eq!((contents(memory.view()), memory.view().read(offset)), (expected, value));
    }
}

#[test]
fn values_of_any_size_and_alignment_touch_only_their_bytes() {
    round_trip::<1>();
    round_trip::<4>();
    round_trip::<6>();
    round_trip::<8>();
    round_trip::<12>();
    round_trip::<60>();
    round_trip::<64>();
    round_trip::<68>();
}

/// With `ptr::copy`, an optimised build fetches the byte once and spins for ever.
#[test]
fn a_copy_sees_another_threads_store() {
    let memory = SharedMemory::private(1).unwrap();
    let (view, mut byte) = (memory.view(), [0]);
    std::thread::scope(|scope| {
        scope.spawn(|| view.copy_from(&[7]));
        while byte == [0] {
            view.copy_to(&mut byte);
        }
    });
    assert_eq!(byte, [7]);
}

#[test]
fn a_stream_fills_every_target() {
    let memory = SharedMemory::private(3 * 1024).unwrap();
    let [from, one, other] = [0, 1024, 2048].map(|at| memory.view().slice(at, 1024));
    let data: Vec<u8> = (0..1024).map(|at| (at % 251) as u8 + 1).collect();
    for len in [512, 500] {
        memory.view().zero();
        from.copy_from(&data);
        Stream::default().copy(from.slice(3, len), [one, other]);
        let expected = [&data[3..][..len], &vec![0; 1024 - len]].concat();
        assert_eq!([contents(one), contents(other)], [expected.clone(), expected]);
    }
}

#[test]
fn files_are_read_and_written_past_four_gibibytes() {
    let file = rustix::fs::memfd_create("file", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let (memory, far) = (SharedMemory::private(5).unwrap(), 5 << 30);
    memory.view().copy_from(b"hello");
    assert_eq!(memory.view().write_to_file(&file, far, ReadWriteFlags::empty()), Ok(5));
    assert_eq!(memory.view().write_to_file(&file, 0, ReadWriteFlags::APPEND), Ok(5));
    assert_eq!(memory.view().read_from_file(&file, far + 3), Ok(5));
    assert_eq!(contents(memory.view()), b"lohel");
    assert_eq!(memory.view().read_from_file(&file, u64::MAX), Err(Errno::INVAL));
}

/// As 4 KiB-aligned regions do on a host with larger pages.
#[test]
fn a_mapping_may_start_inside_a_page() {
    let page = rustix::param::page_size();
    let file = std::fs::File::from(SharedMemory::create("file", 2 * page).unwrap().1);
    file.write_all_at(b"across", page as u64 - 3).unwrap();
    let memory = SharedMemory::map(&file, page as u64 - 3, 6).unwrap();
    memory.exclude_from_dumps().unwrap();
    assert_eq!(contents(memory.view()), b"across");
    assert!(SharedMemory::join(&[memory.view(), memory.view()]).is_err());

    assert_eq!(pages_around(4096, 4096, 4 << 10), 4096..8192);
    assert_eq!(pages_around(60 << 10, 8192, 16 << 10), 48 << 10..80 << 10);
    assert_eq!(pages_around(60 << 10, 8192, 64 << 10), 0..128 << 10);
}
