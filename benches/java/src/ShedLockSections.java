import com.zaxxer.hikari.HikariDataSource;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Function;
import net.javacrumbs.shedlock.core.ClockProvider;
import net.javacrumbs.shedlock.core.LockConfiguration;
import net.javacrumbs.shedlock.core.LockProvider;
import net.javacrumbs.shedlock.core.SimpleLock;
import net.javacrumbs.shedlock.provider.jdbc.JdbcLockProvider;

/** ShedLock's JDBC provider, on a HikariCP pool. The setting is the size of the pool. */
final class ShedLockSections {
    private static final Duration LEASE = Duration.ofSeconds(30);
    private static final Map<String, LockProvider> PROVIDERS = new HashMap<>();

    static Function<String, Worker.Section> of(String setting, String url) {
        var provider = PROVIDERS.computeIfAbsent(setting + url, unused -> connect(setting, url));
        return key -> new Worker.Section() {
            SimpleLock held;

            /** ShedLock only tries a lock, so this tries until it has it. */
            @Override
            public void lock() {
                do {
                    var request = new LockConfiguration(ClockProvider.now(), key, LEASE, Duration.ZERO);
                    held = provider.lock(request).orElse(null);
                } while (held == null);
            }

            @Override
            public void runBodyAndUnlock() {
                held.unlock();
            }
        };
    }

    private static LockProvider connect(String setting, String url) {
        var pool = new HikariDataSource();
        pool.setJdbcUrl(url);
        if (!setting.equals("default")) pool.setMaximumPoolSize(Integer.parseInt(setting));
        return new JdbcLockProvider(pool);
    }
}
