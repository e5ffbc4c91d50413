//! Drives that are added to a running daemon, and taken from it.

use super::drive::{PLAIN, mount};
use super::*;
use crate::operating::Service;

tests![a_pci_drive_comes_and_goes, a_kernels_drive_comes_and_goes];

/// A client whose memory was mapped for the drive's first stay uses it in the second.
fn comes_and_goes(dir: &Path, medium: &str) -> Result<()> {
    let steady = ext4().mount()?;
    let service = Service::start(&[steady.dir()], "")?;
    let mut client = None;
    for seed in 0..2 {
        service.reload(&[steady.dir(), dir], "")?;
        assert_eq!(service.volume(dir)?.medium, medium);
        let rt = client.get_or_insert(service.daemon.connect()?);
        let (path, mut model) = (dir.join("file"), bytes(seed, 3 * MIB));
        let file = direct_file(rt, &path, &model)?;
        awkward_transfers(rt, dir, &file, &mut model)?;
        drop(file);
        service.reload(&[steady.dir()], "")?;
        same(&stored(&path)?, &model)?;
    }
    Ok(())
}

fn a_pci_drive_comes_and_goes() -> Result<()> {
    let dir = scratch().join("volume");
    PLAIN.with_ext4(0)?;
    PLAIN.bind("vfio-pci")?;
    let _volume = PLAIN.create(&dir, &[])?;
    comes_and_goes(&dir, "pci")
}

fn a_kernels_drive_comes_and_goes() -> Result<()> {
    comes_and_goes(&mount(&PLAIN.with_ext4(0)?)?, "nvme")
}
