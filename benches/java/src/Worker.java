import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.ArrayList;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.locks.LockSupport;
import java.util.function.Function;
import java.util.stream.LongStream;

/** The worker process for Redisson and ShedLock. ../../src/protocol.rs describes its protocol. */
public final class Worker {
    private static final OperatingSystemMXBean SYSTEM =
            ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

    /** One task's lock, with the body that runs under it. */
    interface Section {
        void lock();

        void runBodyAndUnlock();
    }

    /** {@code sections} gives the section for a key. */
    record Job(Function<String, Section> sections, int tasks, String key, boolean contended) {
        static Job parse(String[] words) {
            boolean contended = Boolean.parseBoolean(words[6]);
            var sections = words[1].equals("shedlock")
                    ? ShedLockSections.of(words[2], words[3])
                    : RedissonSections.of(words[1], words[2], words[3], contended);
            return new Job(sections, Integer.parseInt(words[4]), words[5], contended);
        }
    }

    record Window(long start, long open, long close) {
        static Window parse(String[] words) {
            long offset = System.nanoTime() - ChronoUnit.NANOS.between(Instant.EPOCH, Instant.now());
            return new Window(
                    Long.parseLong(words[1]) * 1000 + offset,
                    Long.parseLong(words[2]) * 1000 + offset,
                    Long.parseLong(words[3]) * 1000 + offset);
        }
    }

    record Measurements(long locks, long bodies, long[] waits) {}

    public static void main(String[] args) {
        // Exit explicitly, because Redisson's threads would keep the process alive.
        try {
            serve();
            System.exit(0);
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    private static void serve() throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        var threads = Executors.newCachedThreadPool();
        for (String line; (line = input.readLine()) != null; ) {
            var job = Job.parse(line.split(" "));
            System.out.println("ready");
            var window = Window.parse(input.readLine().split(" "));

            var tasks = new ArrayList<Future<Measurements>>();
            for (int task = 0; task < job.tasks; task++) {
                var key = job.contended ? job.key : job.key + ":" + task;
                tasks.add(threads.submit(() -> runTask(job, key, window)));
            }
            sleepUntil(window.open);
            long cpu = SYSTEM.getProcessCpuTime();
            sleepUntil(window.close);
            cpu = SYSTEM.getProcessCpuTime() - cpu;

            long locks = 0;
            long bodies = 0;
            var waits = new StringBuilder();
            for (var task : tasks) {
                var measurements = task.get();
                locks += measurements.locks;
                bodies += measurements.bodies;
                for (long wait : measurements.waits) waits.append(' ').append(wait);
            }
            System.out.println("done " + locks + " " + bodies + " " + cpu / 1000 + waits);
        }
    }

    private static Measurements runTask(Job job, String key, Window window) {
        var section = job.sections.apply(key);
        var waits = LongStream.builder();
        long locks = 0;
        long bodies = 0;
        sleepUntil(window.start);
        for (long requested; (requested = System.nanoTime()) < window.close; ) {
            section.lock();
            long granted = System.nanoTime();
            section.runBodyAndUnlock();

            bodies++;
            if (granted < window.open) continue;
            if (granted < window.close) locks++;
            waits.add((Math.min(granted, window.close) - requested) / 1000);
        }
        return new Measurements(locks, bodies, waits.build().toArray());
    }

    private static void sleepUntil(long time) {
        for (long left; (left = time - System.nanoTime()) > 0; ) LockSupport.parkNanos(left);
    }
}
