import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import org.redisson.Redisson;
import org.redisson.api.RBucket;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.StringCodec;
import org.redisson.config.Config;

/** Redisson's two locks. The setting is a fixed lease in seconds. */
final class RedissonSections {
    private static final Map<String, RedissonClient> CLIENTS = new HashMap<>();

    static Function<String, Worker.Section> of(String name, String setting, String address, boolean contended) {
        var client = CLIENTS.computeIfAbsent(address, RedissonSections::connect);
        long leaseSeconds = setting.equals("default") ? 0 : Long.parseLong(setting);
        return key -> new Worker.Section() {
            final RLock lock = name.equals("redisson-fair") ? client.getFairLock(key) : client.getLock(key);
            final RBucket<String> counter = client.getBucket(key + ":count", StringCodec.INSTANCE);

            @Override
            public void lock() {
                if (leaseSeconds == 0) lock.lock();
                else lock.lock(leaseSeconds, TimeUnit.SECONDS);
            }

            @Override
            public void runBodyAndUnlock() {
                if (contended) counter.set(Long.toString(Long.parseLong(counter.get()) + 1));
                lock.unlock();
            }
        };
    }

    private static RedissonClient connect(String address) {
        var config = new Config().setTcpNoDelay(true);
        // A ping could time out while the worker is frozen between measurements.
        config.useSingleServer().setAddress("redis://" + address).setPingConnectionInterval(0);
        return Redisson.create(config);
    }
}
