//! The URL's options, looked up by any of the names that the drivers give them.
//!
//! Drivers write one name as `sslMode`, `ssl-mode` or `ssl_mode`, so case, hyphens and underscores do
//! not count. No error repeats a value, except the path of a file.

use crate::backend::option_file;
use crate::backend::sql::dialect::separators::check_has_no_password;
use crate::types::error::{Error, Result};

/// A key or a chain of a client's certificates has a few thousand bytes.
const MAX_FILE_KIB: u64 = 1024;

/// The options that have not been taken yet, in the URL's order.
pub(super) struct Parameters(Vec<Parameter>);

pub(super) struct Parameter {
    /// The name by which the option was taken.
    pub(super) name: &'static str,
    /// The name as the URL has it.
    pub(super) spelling: String,
    pub(super) value: String,
    /// Whether it could be the rest of a password that has an unescaped `&`.
    pub(super) follows_password: bool,
}

impl Parameters {
    pub(super) fn new(options: Vec<(String, String)>) -> Result<Self> {
        let (mut parameters, mut follows_password) = (Vec::new(), false);
        for (spelling, value) in options {
            let name = normalize(&spelling);
            let is_password = name.contains("password") || name == "pwd";
            if !is_password {
                check_has_no_password("an option of the URL", &value)?;
            }
            parameters.push(Parameter {
                name: "",
                spelling,
                value,
                follows_password,
            });
            follows_password = is_password;
        }
        Ok(Self(parameters))
    }

    /// Removes the option that has one of `names`. It fails if two of them have different values.
    pub(super) fn take(&mut self, names: &[&'static str]) -> Result<Option<Parameter>> {
        let mut found: Option<Parameter> = None;
        for &name in names {
            for parameter in self.0.extract_if(.., |it| it.is_named(name)) {
                let parameter = Parameter { name, ..parameter };
                match &found {
                    None => found = Some(parameter),
                    Some(first) if first.value == parameter.value => {}
                    Some(first) => return Err(conflict(&first.spelling, &parameter.spelling)),
                }
            }
        }
        Ok(found)
    }

    /// Takes an option for which the URL also has a place of its own. An empty value counts as none.
    pub(super) fn take_or(
        &mut self,
        names: &[&'static str],
        in_url: Option<String>,
    ) -> Result<Option<String>> {
        let option = self.take(names)?.filter(|it| !it.value.is_empty());
        match (option, in_url.filter(|it| !it.is_empty())) {
            (Some(option), Some(in_url)) if option.value != in_url => Err(Error::config(format!(
                "the URL has another {} than its option {}; remove one of them",
                names[0], option.spelling
            ))),
            (option, in_url) => Ok(option.map(|it| it.value).or(in_url)),
        }
    }

    pub(super) fn take_flag(&mut self, names: &[&'static str]) -> Result<Option<bool>> {
        let parse = |it: Parameter| it.flag().ok_or_else(|| it.must_be("true or false"));
        self.take(names)?.map(parse).transpose()
    }

    /// Takes an option that names a file.
    pub(super) fn take_path(&mut self, names: &[&'static str]) -> Result<Option<Parameter>> {
        match self.take(names)? {
            Some(it) if it.value.contains("-----BEGIN") || it.value.starts_with("classpath:") => {
                Err(it.must_be("the path of a file, and not PEM text or a classpath resource"))
            }
            found => Ok(found),
        }
    }

    pub(super) fn into_rest(self) -> Vec<Parameter> {
        self.0
    }
}

impl Parameter {
    pub(super) fn is_named(&self, name: &str) -> bool {
        normalize(&self.spelling) == normalize(name)
    }

    /// The value as a boolean. As on a command line, an option without a value is true.
    pub(super) fn flag(&self) -> Option<bool> {
        match &*self.value.to_lowercase() {
            "" | "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        }
    }

    /// The value as a list.
    pub(super) fn items(&self) -> impl Iterator<Item = &str> {
        (self.value.split([',', ';', ' '])).filter(|item| !item.is_empty())
    }

    /// The file that the value names.
    pub(super) fn read_file(&self) -> Result<Vec<u8>> {
        option_file::read(&self.spelling, &self.value, MAX_FILE_KIB)
    }

    pub(super) fn must_be(&self, what: &str) -> Error {
        Error::config(format!("URL option {} must be {what}", self.spelling))
    }
}

pub(super) fn normalize(name: &str) -> String {
    name.to_lowercase().replace(['-', '_'], "")
}

pub(super) fn conflict(first: &str, second: &str) -> Error {
    Error::config(format!(
        "the URL options {first} and {second} contradict each other; remove one of them"
    ))
}
