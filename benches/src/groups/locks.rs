//! What a lock call costs on each route.

use std::fs;

use anyhow::Result;

use crate::{Backing, Cell, Lab, MIB, Suite, data};

pub(super) fn cells(suite: &mut Suite) {
    suite.add("lock/local", |lab| lock_and_unlock(lab, false));
    suite.add("lock/direct", |lab| lock_and_unlock(lab, true));
}

fn lock_and_unlock(lab: &mut Lab, is_direct: bool) -> Result<Cell> {
    let site = lab.site(Backing::Ram, 2 * MIB)?;
    let (path, plain) = (site.dir.join("file"), site.plain_dir.join("file"));
    [&path, &plain].into_iter().try_for_each(|path| data::write_file(path, MIB, 1))?;
    let ours = match is_direct {
        true => data::open_direct(&site.runtime, &path)?,
        false => site.runtime.open(&path)?,
    };
    let plain = fs::File::open(plain)?;
    let cell = Cell::on(&site)
        .byway("lock, unlock", move |ops| {
            Ok((0..ops).try_for_each(|_| ours.lock().and_then(|()| ours.unlock()))?)
        })
        .baseline("std::fs", move |ops| {
            Ok((0..ops).try_for_each(|_| plain.lock().and_then(|()| plain.unlock()))?)
        });
    Ok(if is_direct { cell.note("the gate's CPU time is not counted") } else { cell })
}
