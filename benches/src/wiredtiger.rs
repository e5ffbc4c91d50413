//! YCSB's workloads on the WiredTiger that is installed, which is loaded when it is needed.

#![allow(unsafe_code, reason = "calls a C library through its tables of methods")]

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::{Result, bail, ensure};

use crate::load::{Cursor, Load};
use crate::{Skip, data};

/// The release whose structures are described here: Debian's and Ubuntu's.
const VERSION: (c_int, c_int) = (3, 2);
// Places of methods in `WT_CONNECTION`, `WT_SESSION` and `WT_CURSOR`, counted in pointers.
const CLOSE: usize = 2;
const OPEN_SESSION: usize = 8;
const OPEN_CURSOR: usize = 5;
const CREATE: usize = 7;
const VERIFY: usize = 20;
const CHECKPOINT: usize = 27;
const GET_VALUE: usize = 5;
const SET_KEY: usize = 6;
const SET_VALUE: usize = 7;
const NEXT: usize = 10;
const RESET: usize = 12;
const SEARCH: usize = 13;
const INSERT: usize = 15;
const CLOSE_CURSOR: usize = 20;
const NOT_FOUND: c_int = -31803;

const TABLE: *const c_char = c"table:ycsb".as_ptr();
const NONE: *const c_char = null();
const VALUE_LEN: usize = 96;

type Object = *mut c_void;
type Open = unsafe extern "C" fn(*const c_char, *const c_char, *const c_char, *mut Object) -> c_int;

/// `WT_ITEM`.
#[repr(C)]
struct Item(*const u8, usize, [usize; 3]);

/// Calls a method. Each takes only pointers and integers, so one signature serves for all.
macro_rules! call {
    ($object:expr, $place:expr $(, $argument:expr)*) => {{
        let object: Object = $object;
        // SAFETY: the object is open, and the arguments are those that wiredtiger.h gives the method.
        unsafe { (*object.cast::<unsafe extern "C" fn(Object, ...) -> c_int>().add($place))(object $(, $argument)*) }
    }};
}

fn check(code: c_int) -> Result<()> {
    ensure!(code == 0, "WiredTiger failed with {code}");
    Ok(())
}

/// Fails with [`Skip`] unless WiredTiger is installed.
pub fn find() -> Result<()> {
    load().map(drop)
}

fn load() -> Result<Open> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the signatures are wiredtiger.h's, and the library is never unloaded.
    unsafe {
        let library = libc::dlopen(c"libwiredtiger.so.0".as_ptr(), libc::RTLD_NOW);
        ensure!(!library.is_null(), Skip("WiredTiger is not installed".into()));
        let version: extern "C" fn(&mut c_int, &mut c_int, *mut c_int) =
            std::mem::transmute(libc::dlsym(library, c"wiredtiger_version".as_ptr()));
        version(&mut major, &mut minor, null_mut());
        ensure!((major, minor) == VERSION, Skip(format!("WiredTiger {major}.{minor} is not 3.2")));
        Ok(std::mem::transmute::<Object, Open>(libc::dlsym(library, c"wiredtiger_open".as_ptr())))
    }
}

/// What a [`Database`] is like.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How many records it starts with, each of about 100 bytes.
    pub records: u64,
    /// The size of WiredTiger's own cache.
    pub cache_mib: u64,
    /// Whether it opens its data with `O_DIRECT`.
    pub is_direct: bool,
}

/// One table with 4 KiB pages, and one thread's cursor on it. Its keys come in a fixed order.
pub struct Database {
    connection: Object,
    session: Object,
    cursor: Object,
    records: u64,
    keys: Cursor,
    random: fastrand::Rng,
}

impl Database {
    /// Opens the database in `dir`, or creates an empty one.
    pub fn open(dir: &Path, Settings { records, cache_mib, is_direct }: Settings) -> Result<Self> {
        let direct = if is_direct { ",direct_io=[data]" } else { "" };
        let config = CString::new(format!("create,cache_size={cache_mib}MB{direct}"))?;
        let (open, dir) = (load()?, CString::new(dir.as_os_str().as_bytes())?);
        let mut connection = null_mut();
        // SAFETY: the texts are C strings.
        check(unsafe { open(dir.as_ptr(), NONE, config.as_ptr(), &raw mut connection) })?;
        fastrand::seed(1);
        let keys = Cursor::new(Load { is_skewed: true, ..Load::read(1, 1) }, records);
        let (session, cursor, random) = (null_mut(), null_mut(), fastrand::Rng::new());
        let mut db = Self { connection, session, cursor, records, keys, random };
        check(call!(connection, OPEN_SESSION, NONE, NONE, &raw mut db.session))?;
        let format = c"key_format=Q,value_format=u,leaf_page_max=4KB,internal_page_max=4KB";
        check(call!(db.session, CREATE, TABLE, format.as_ptr()))?;
        db.open_cursor().map(|()| db)
    }

    fn open_cursor(&mut self) -> Result<()> {
        check(call!(self.session, OPEN_CURSOR, TABLE, NONE, NONE, &raw mut self.cursor))
    }

    /// Inserts the records, and makes them durable.
    pub fn load(&mut self) -> Result<()> {
        (0..self.records).try_for_each(|key| self.put(key))?;
        check(call!(self.session, CHECKPOINT, NONE))
    }

    /// Has WiredTiger check the table's structure and checksums.
    pub fn verify(&mut self) -> Result<()> {
        check(call!(self.cursor, CLOSE_CURSOR))?;
        check(call!(self.session, VERIFY, TABLE, NONE))?;
        self.open_cursor()
    }

    /// Runs operations of a workload from `A` to `F`, and returns a checksum of what they read.
    pub fn run(&mut self, workload: char, ops: u64) -> Result<u64> {
        let mut sum = 0_u64;
        for _ in 0..ops {
            let (key, percent) = (self.keys.offset(), self.random.u8(..100));
            let read = match (workload, percent) {
                ('A', ..50) | ('B', ..5) => self.put(key).map(|()| 0),
                ('D' | 'E', ..5) => {
                    self.records += 1;
                    self.put(self.records - 1).map(|()| 0)
                }
                ('F', ..50) => self.scan(key, 1).and_then(|sum| self.put(key).map(|()| sum)),
                ('A'..='C' | 'F', _) => self.scan(key, 1),
                ('D', _) => {
                    let age = (self.records as f64).powf(self.random.f64()) as u64;
                    self.scan(self.records - age.min(self.records), 1)
                }
                ('E', _) => {
                    let count = self.random.u8(1..=100);
                    self.scan(key, count)
                }
                _ => bail!("there is no workload {workload}"),
            };
            sum = sum.rotate_left(1) ^ read?;
        }
        Ok(sum)
    }

    fn put(&mut self, key: u64) -> Result<()> {
        let mut value = [0; VALUE_LEN];
        data::fill(&mut value, u64::from(self.random.u32(..)) * 8);
        let item = Item(value.as_ptr(), VALUE_LEN, [0; 3]);
        call!(self.cursor, SET_KEY, key);
        call!(self.cursor, SET_VALUE, &raw const item);
        check(call!(self.cursor, INSERT))
    }

    fn scan(&mut self, key: u64, count: u8) -> Result<u64> {
        call!(self.cursor, SET_KEY, key);
        check(call!(self.cursor, SEARCH))?;
        let (mut item, mut sum) = (Item(null(), 0, [0; 3]), 0_u64);
        for left in (0..count).rev() {
            check(call!(self.cursor, GET_VALUE, &raw mut item))?;
            ensure!(item.1 == VALUE_LEN, "a value has {} bytes", item.1);
            // SAFETY: the value is valid until the cursor moves.
            sum = sum.wrapping_add(unsafe { item.0.cast::<u64>().read_unaligned() });
            match if left > 0 { call!(self.cursor, NEXT) } else { NOT_FOUND } {
                NOT_FOUND => break,
                code => check(code)?,
            }
        }
        check(call!(self.cursor, RESET)).map(|()| sum)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        call!(self.connection, CLOSE, NONE);
    }
}
