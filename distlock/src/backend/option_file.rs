//! Reads a small file that the configuration names, such as a password or a certificate.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::types::error::{Error, Result};

/// Reads the file that the URL option `option` names, as [`read_with`] does.
pub(super) fn read(option: &str, path: impl AsRef<Path>, max_kib: u64) -> Result<Vec<u8>> {
    read_with(&path, max_kib, |what| problem(option, &path, what))
}

/// The file's bytes, without the byte order mark that some editors add. It blocks, and refuses a file of
/// over `max_kib` KiB. `problem` makes an error from the rest of a sentence that begins with the file.
pub(super) fn read_with(
    path: impl AsRef<Path>,
    max_kib: u64,
    problem: impl Fn(&str) -> Error,
) -> Result<Vec<u8>> {
    let (mut bytes, max_bytes) = (Vec::new(), max_kib * 1024);
    File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|cause| problem("cannot be read").with_source(cause))?;
    if bytes.len() as u64 > max_bytes {
        return Err(problem(&format!("is over the limit of {max_kib} KiB")));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes());
    Ok(text.map(Vec::from).unwrap_or(bytes))
}

/// The error for a file that a URL option names. `what` is the rest of a sentence that begins with
/// the file.
pub(super) fn problem(option: &str, path: impl AsRef<Path>, what: &str) -> Error {
    let path = path.as_ref();
    Error::config(format!("the file {path:?} of URL option {option} {what}"))
}
