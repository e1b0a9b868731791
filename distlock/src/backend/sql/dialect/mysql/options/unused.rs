//! The options of other drivers that distlock does not act on. Each is ignored or refused, and one that
//! is in no list here is an error, so that a misspelt option is never ignored.

use super::ONE_SERVER;
use super::parameters::{Parameter, Parameters, normalize};
use crate::types::error::{Error, Result};

/// Options that affect security or the choice of server, and that distlock cannot honour.
struct Refusal {
    names: &'static str,
    /// The values that ask for nothing that distlock does not do.
    unless: &'static [&'static str],
    reason: &'static str,
}

const REFUSED: &[Refusal] = &[
    Refusal {
        names: "trustStore trustStorePassword trustStoreType trustCertificateKeyStoreUrl \
            trustCertificateKeyStorePassword trustCertificateKeyStoreType",
        unless: &[],
        reason: "distlock reads no Java keystore; export the CA with `keytool -exportcert -rfc`, and \
            give that file as ssl-ca",
    },
    Refusal {
        names: "keyStore keyStorePassword keyStoreType keyPassword clientCertificateKeyStoreUrl \
            clientCertificateKeyStorePassword clientCertificateKeyStoreType sslidentity \
            sslpassword ssl-passphrase",
        unless: &[],
        reason: "distlock reads no keystore or encrypted key; convert it with `openssl pkcs12 \
            -nodes`, and give the result as ssl-cert and ssl-key",
    },
    Refusal {
        names: "tlsCiphersuites enabledSSLCipherSuites ssl-cipher",
        unless: &[],
        reason: "the cipher suites cannot be chosen here; restrict them on the server, and remove \
            the option",
    },
    Refusal {
        names: "ssl-crl ssl-crlpath",
        unless: &[],
        reason: "distlock checks no revocation list; remove the option, and give only certificates \
            that you still trust as ssl-ca",
    },
    Refusal {
        names: "ssl-fp ssl-fplist",
        unless: &[],
        reason: "distlock checks no fingerprint; give the server's certificate itself as ssl-ca",
    },
    Refusal {
        names: "tls-sni-servername",
        unless: &[],
        reason: "the name that is sent is the URL's host; put it there",
    },
    Refusal {
        names: "ssl-fips-mode fipsCompliantJsse",
        unless: &["off", "false"],
        reason: "distlock has no FIPS mode; remove the option",
    },
    Refusal {
        names: "keyManagerFactoryProvider keyStoreProvider sslContextProvider \
            trustManagerFactoryProvider tlsSocketType propertiesTransform",
        unless: &[],
        reason: "distlock cannot run Java classes; write the settings that they make in the URL",
    },
    Refusal {
        names: "socketFactory socksProxyHost socksProxyPort socksProxyRemoteDns cloudSqlInstance \
            pipe path namedPipePath sharedMemory localSocketAddress bind-address",
        unless: &[],
        reason: "distlock connects only by plain TCP or a Unix socket; put the server, or a tunnel \
            to it on this machine, in the URL",
    },
    Refusal {
        names: "credentialType idTokenFile ociConfigFile ociConfigProfile ldapServerHostname \
            servicePrincipalName jaasApplicationName \
            authenticationOpenidConnectCallbackHandler authenticationWebAuthnCallbackHandler \
            authenticationFidoCallbackHandler password2 password3",
        unless: &[],
        reason: "distlock logs in with one password; supply a token through password_file or \
            LockerBuilder::credentials",
    },
    Refusal {
        names: "passwordCharacterEncoding",
        unless: &["utf-8", "utf8", "utf8mb4"],
        reason: "the password is sent as UTF-8; set it in that encoding, and remove the option",
    },
    Refusal {
        names: "defaults-file defaults-extra-file login-path",
        unless: &[],
        reason: "distlock reads no option file; write its settings in the URL",
    },
    Refusal {
        names: "initSql init-command",
        unless: &[],
        reason: "distlock runs only its own statements, since others could free a lock; remove the \
            option",
    },
    Refusal {
        names: "paranoid",
        unless: &["false"],
        reason: "errors can name the user and the host, though never the password; remove the \
            option",
    },
    Refusal {
        names: "dnsSrv dns-srv-name address type priority galeraAllowedState",
        unless: &["false"],
        reason: ONE_SERVER,
    },
];

/// The options of sqlx, Prisma, MySQL's own client and the drivers for Go and Node.js that cannot matter.
const IGNORED: &str = "\
    charset collation timezone statement-cache-capacity connection-attributes pipes_as_concat \
    no_engine_substitution set_names connection_limit pool_timeout socket_timeout \
    max_connection_lifetime max_idle_connection_lifetime statement_cache_size prefer_socket \
    schema default-character-set compress compression-algorithms zstd-compression-level \
    local-infile reconnect secure-auth ssl-session-data \
    ssl-session-data-continue-on-failed-reuse parseTime loc interpolateParams multiStatements \
    timeout readTimeout writeTimeout connectionLimit multipleStatements enableRedirect";

/// The same for MySQL Connector/J, from version 5.1, and MariaDB Connector/J, from version 2.7. Most
/// concern result sets, prepared statements, pools and logging. The rest cannot matter for these reasons:
///
/// - The statements are ASCII, and distlock sets the session variables that they depend on.
/// - The options for failover and load balancing need several hosts, which are refused.
/// - A timeout must not close a connection that holds locks, and a new connection does not get them back.
/// - distlock never sends a local file, follows a redirect or uses the system's client certificates.
const IGNORED_JDBC: &str = "\
    allowLoadLocalInfile allowLoadLocalInfileInPath allowLocalInfile allowMasterDownConnection \
    allowMasterDownConnections allowMultiQueries allowNanAndInf allowReplicaDownConnections \
    allowSlaveDownConnections allowSourceDownConnections allowUrlInLocalInfile \
    alwaysSendSetIsolation assureReadOnly autoClosePStmtStreams autocommit autoDeserialize \
    autoGenerateTestcaseScript autoReconnect autoReconnectForPools autoSlowLog \
    blankTableNameMeta blobsAreStrings blobSendChunkSize cacheCallableStmts cacheCodecs \
    cacheDefaultTimeZone cachePrepStmts cacheResultSetMetadata cacheServerConfiguration \
    callableStmtCacheSize capitalizeTypeNames characterEncoding characterSetResults \
    clientInfoProvider clobberStreamingResults clobCharacterEncoding \
    compensateOnDuplicateKeyUpdateCounts connectionCollation connectionLifecycleInterceptors \
    connectionTimeZone continueBatchOnError createDatabaseIfNotExist customCharsetMapping \
    databaseTerm defaultFetchSize detectCustomCollations disablePipeline \
    disconnectOnExpiredPasswords dontCheckOnDuplicateKeyUpdateInSQL dontTrackOpenResources \
    dumpMetadataOnColumnNotFound dumpQueriesOnException dynamicCalendars elideSetAutoCommits \
    emptyStringsConvertToZero emulateLocators emulateUnsupportedPstmts enableEscapeProcessing \
    enablePacketDebug enableQueryTimeouts ensureSocketState exceptionInterceptors \
    explainSlowQueries failOnReadOnly failoverLoopRetries failOverReadOnly \
    fallbackToSystemKeyStore forceConnectionTimeZoneToSession functionsNeverReturnBlobs \
    gatherPerfMetrics generateSimpleParameterMetadata geometryDefaultType \
    getProceduresReturnsFunctions ha.enableJMX ha.loadBalanceStrategy haEnableJMX \
    haLoadBalanceStrategy holdResultsOpenOverStatementClose ignoreNonTxTables \
    includeInnodbStatusInDeadlockExceptions includeThreadDumpInDeadlockExceptions \
    includeThreadNamesAsStatementComment initialTimeout interactiveClient \
    jdbcCompliantTruncation largeRowSizeThreshold loadBalanceAutoCommitStatementRegex \
    loadBalanceAutoCommitStatementThreshold loadBalanceBlacklistTimeout \
    loadBalanceBlocklistTimeout loadBalanceConnectionGroup loadBalanceEnableJMX \
    loadBalanceExceptionChecker loadBalanceHostRemovalGracePeriod loadBalancePingTimeout \
    loadBalanceSQLExceptionSubclassFailover loadBalanceSQLStateFailover loadBalanceStrategy \
    loadBalanceValidateConnectionOnSwapServer locatorFetchBufferSize log logger logSlowQueries \
    logXaCommands maintainTimeStats maxAllowedPacket maxByteArrayAsHex maxIdleTime \
    maximizeMysqlCompatibility maxPoolSize maxQuerySizeToLog maxReconnects maxRows \
    metadataCacheSize metaExportedKeys minPoolSize netTimeoutForStreamingResults \
    noAccessToProcedureBodies noDatetimeStringSync noTimezoneConversionForDateType \
    noTimezoneConversionForTimeType nullCatalogMeansCurrent nullDatabaseMeansCurrent \
    nullNamePatternMatchesAll oldModeNoPrecisionTimestamp openTelemetry \
    overrideSupportsIntegrityEnhancementFacility packetDebugBufferSize padCharsWithSpace \
    parseInfoCacheFactory pedantic permitNoResults permitRedirect \
    pinGlobalTxToPhysicalConnection pool poolName poolValidMinDelay \
    populateInsertRowWithDefaultValues prepStmtCacheSize prepStmtCacheSqlLimit preserveInstants \
    processEscapeCodesForPrepStmts profilerEventHandler profileSQL pureLocalDateTime \
    queriesBeforeRetryMaster queriesBeforeRetrySource queryInfoCacheFactory queryInterceptors \
    queryTimeoutKillsConnection readFromMasterWhenNoSlaves readFromSourceWhenNoReplicas \
    readOnlyPropagatesToServer reconnectAtTxEnd registerJmxPool relaxAutoCommit \
    replicationConnectionGroup replicationEnableJMX reportMetricsIntervalMillis resourceId \
    resultSetSizeThreshold retainStatementAfterResultSetClose retriesAllDown \
    returnMultiValuesGeneratedIds rewriteBatchedStatements rollbackOnPooledClose \
    roundRobinLoadBalance runningCTS13 scrollTolerantForwardOnly secondsBeforeRetryMaster \
    secondsBeforeRetrySource selfDestructOnPingMaxOperations selfDestructOnPingSecondsLifetime \
    sendFractionalSeconds sendFractionalSecondsForTime serverAffinityOrder \
    serverConfigCacheFactory serverTimezone sessionVariables slowQueryThresholdMillis \
    slowQueryThresholdNanos statementInterceptors staticGlobal strictFloatingPoint strictUpdates \
    tcpAbortiveClose tcpKeepAlive tcpKeepCount tcpKeepIdle tcpKeepInterval tcpNoDelay tcpRcvBuf \
    tcpSndBuf tcpTrafficClass tinyInt1isBit traceProtocol trackSchema trackSessionState \
    transactionIsolation transactionReplay transactionReplaySize transformedBitIsBoolean \
    treatMysqlDatetimeAsTimestamp treatUtilDateAsTimestamp ultraDevHack useAffectedRows \
    useBatchMultiSend useBatchMultiSendNumber useBlobToStoreUTF8OutsideBMP useBulkStmts \
    useBulkStmtsForInserts useCatalogTerm useColumnNamesInFindColumn useCompression useConfigs \
    useCursorFetch useDirectRowUnpack useDynamicCharsetInfo useFastDateParsing useFastIntParsing \
    useFractionalSeconds useGmtMillisForDatetimes useHostsInPrivileges useInformationSchema \
    useIpForKillQuery useJDBCCompliantTimezoneShift useJvmCharsetConverters \
    useLegacyDatetimeCode useLocalSessionState useLocalTransactionState useMysqlMetadata \
    useNanosForElapsedTime useOldAliasMetadataBehavior useOldUTF8Behavior \
    useOnlyServerErrorMessages usePipelineAuth useReadAheadInput useResetConnection \
    useServerPrepStmts useSqlStateCodes useSSPSCompatibleTimezoneShift \
    useStreamLengthsInPrepStmts useTimezone useUnbufferedInput useUnicode useUsageAdvisor \
    utf8OutsideBmpExcludedColumnNamePattern utf8OutsideBmpIncludedColumnNamePattern uuidAsString \
    validConnectionTimeout yearIsDateType zeroDateTimeBehavior";

/// Fails unless every option that is left can be ignored.
pub(super) fn check(parameters: Parameters) -> Result<()> {
    for option in parameters.into_rest() {
        let is_in = |names: &str| names.split(' ').any(|name| option.is_named(name));
        let reason = match REFUSED.iter().find(|refusal| is_in(refusal.names)) {
            Some(refusal) if refusal.unless.contains(&&*option.value.to_lowercase()) => continue,
            Some(refusal) => refusal.reason,
            None if is_in(IGNORED) || is_in(IGNORED_JDBC) => continue,
            None if is_plain_name(&option)
                && normalize(&option.spelling).starts_with("xdevapi") =>
            {
                "distlock does not use the X Protocol; use ssl-mode and the other classic options"
            }
            None => return Err(unknown(&option)),
        };
        let problem = format!("URL option {} is not supported", option.spelling);
        return Err(Error::config(problem).with_note(reason));
    }
    Ok(())
}

/// A name with other characters, such as `password:x`, can include a value.
fn is_plain_name(option: &Parameter) -> bool {
    (option.spelling.chars()).all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
}

fn unknown(option: &Parameter) -> Error {
    Error::config(if option.follows_password {
        "unknown URL option after the password; check its spelling, and in a password write & as %26"
            .to_owned()
    } else if is_plain_name(option) {
        format!(
            "unknown URL option {:?} for mysql://; check its spelling",
            option.spelling
        )
    } else {
        "unknown URL option for mysql://; write each as name=value".to_owned()
    })
}
