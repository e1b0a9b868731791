//! Reads certificates and private keys, as PEM or as DER. `option` is the URL option that names the
//! file, and is only for error messages.

use std::fs;
use std::path::{Path, PathBuf};

use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::backend::option_file::{problem, read};
use crate::types::error::Result;

/// A bundle of all public roots has about a quarter of a megabyte.
const MAX_FILE_KIB: u64 = 16 * 1024;

/// The certificates in a file or a directory.
///
/// As in OpenSSL, only the names that `openssl rehash` makes count in a directory. If it has none of those,
/// the files that are named like certificates do.
pub(super) fn read_trusted(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let Ok(entries) = fs::read_dir(path) else {
        return read_certificates(option, path);
    };
    let files = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    let with_ending = |test: fn(&str) -> bool| {
        let has_it = |file: &&PathBuf| {
            file.extension()
                .and_then(|it| it.to_str())
                .is_some_and(test)
        };
        Vec::from_iter(files.iter().filter(has_it).filter(|file| file.is_file()))
    };
    let mut chosen = with_ending(|ending| ending.parse::<u8>().is_ok());
    chosen.retain(|file| {
        file.file_stem()
            .and_then(|it| it.to_str())
            .is_some_and(is_hash)
    });
    if chosen.is_empty() {
        chosen = with_ending(|ending| ["pem", "crt", "cer", "der"].contains(&ending));
    }
    let found = chosen
        .iter()
        .flat_map(|file| read_certificates(option, file));
    let found = Vec::from_iter(found.flatten());
    match found.is_empty() {
        true => Err(problem(option, path, "holds no PEM certificate")),
        false => Ok(found),
    }
}

fn is_hash(name: &str) -> bool {
    hex::decode_to_slice(name, &mut [0; 4]).is_ok()
}

/// It fails unless the file has at least one.
pub(super) fn read_certificates(
    option: &str,
    path: impl AsRef<Path>,
) -> Result<Vec<CertificateDer<'static>>> {
    let bytes = read(option, &path, MAX_FILE_KIB)?;
    if Certificate::from_der(&bytes).is_ok() {
        return Ok(vec![bytes.into()]);
    }
    let found = CertificateDer::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>();
    match found {
        Ok(found) if !found.is_empty() => Ok(found),
        // The parser's message is left out, because it can quote a private key in the same file.
        _ => Err(problem(
            option,
            path,
            "holds no PEM certificate that can be read; convert it with `openssl x509`, or with \
             `openssl pkcs12` if it is a keystore",
        )),
    }
}

pub(super) fn read_key(option: &str, path: &str) -> Result<PrivateKeyDer<'static>> {
    let bytes = read(option, path, MAX_FILE_KIB)?;
    let text = String::from_utf8_lossy(&bytes);
    if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
        let what = "holds an encrypted key; remove the passphrase with `openssl pkey`";
        return Err(problem(option, path, what));
    }
    let key = PrivateKeyDer::from_pem_slice(&bytes).ok();
    key.or_else(|| PrivateKeyDer::try_from(bytes).ok())
        .ok_or_else(|| problem(option, path, "holds no private key"))
}
