//! The options that choose the authentication plugins, and the server's RSA key.

use super::parameters::{Parameter, Parameters, normalize};
use crate::backend::sql::dialect::mysql::protocol::{AuthSettings, Plugin, parse_public_key};
use crate::types::error::Result;

pub(super) fn from_parameters(parameters: &mut Parameters) -> Result<AuthSettings> {
    let mut plugins = Vec::from(Plugin::ALL);
    let allowed = parameters.take(&["restrictedAuth"])?;
    if let Some(allowed) = &allowed {
        plugins.retain(|&plugin| lists(allowed, plugin));
    }
    if let Some(disabled) = parameters.take(&["disabledAuthenticationPlugins"])? {
        // A misspelt name would leave its plugin enabled.
        if !(disabled.items()).all(|item| plugin_named(item).is_some() || is_other_plugin(item)) {
            return Err(disabled.must_be("a list of plugins, such as mysql_clear_password"));
        }
        plugins.retain(|&plugin| !lists(&disabled, plugin));
    }
    let cleartext =
        parameters.take_flag(&["enable-cleartext-plugin", "allowCleartextPasswords"])?;
    let native = parameters.take_flag(&["allowNativePasswords"])?;
    for (flag, plugin) in [(cleartext, Plugin::Cleartext), (native, Plugin::Native)] {
        plugins.retain(|&it| it != plugin || flag != Some(false));
    }

    // The server names the plugin that the account needs. So these two only show that the user expects
    // `mysql_clear_password`.
    let default = parameters.take(&["defaultAuthenticationPlugin", "default-auth"])?;
    let added = parameters.take(&["authenticationPlugins"])?;
    for option in default.iter().chain(&added) {
        if !option.items().all(|item| plugin_named(item).is_some()) {
            let names = Plugin::ALL.map(Plugin::name).join(", ");
            return Err(option.must_be(&format!("among the plugins that distlock has: {names}")));
        }
    }
    let mut naming = [allowed, default, added].into_iter().flatten();
    let is_cleartext_named = naming.any(|option| lists(&option, Plugin::Cleartext));

    let key_file = parameters.take_path(&["serverRSAPublicKeyFile", "server-public-key-path"])?;
    let read_key = |file: Parameter| {
        parse_public_key(&file.read_file()?)
            .ok_or_else(|| file.must_be("the path of the server's public_key.pem"))
    };
    let retrieval = parameters.take_flag(&["allowPublicKeyRetrieval", "get-server-public-key"])?;
    Ok(AuthSettings {
        plugins,
        is_cleartext_enabled: cleartext == Some(true) || is_cleartext_named,
        public_key: key_file.map(read_key).transpose()?,
        may_request_public_key: retrieval.unwrap_or(true),
    })
}

fn lists(option: &Parameter, plugin: Plugin) -> bool {
    option
        .items()
        .any(|item| plugin_named(item) == Some(plugin))
}

/// Connector/J also names a plugin by its class, as in `com.mysql.cj.…MysqlClearPasswordPlugin`.
fn plugin_named(name: &str) -> Option<Plugin> {
    let name = normalize(name.rsplit('.').next()?);
    let name = name.strip_suffix("plugin").unwrap_or(&name);
    (Plugin::ALL.into_iter()).find(|plugin| normalize(plugin.name()) == name)
}

/// Whether `name` is one of Connector/J's plugins that distlock does not have.
fn is_other_plugin(name: &str) -> bool {
    let name = normalize(name.rsplit('.').next().unwrap_or(name));
    name.starts_with("mysqloldpassword") || name.starts_with("authentication")
}
