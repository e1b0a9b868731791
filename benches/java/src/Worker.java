import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Executors;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Future;
import java.util.concurrent.Semaphore;
import java.util.concurrent.locks.LockSupport;
import java.util.function.Function;
import java.util.stream.LongStream;

/** The worker process for Redisson and ShedLock. ../../src/protocol.rs describes its protocol. */
public final class Worker {
    private static final OperatingSystemMXBean SYSTEM =
            ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);
    private static final ExecutorService THREADS = Executors.newCachedThreadPool();

    /** One task's lock, with the body that runs under it. */
    interface Section {
        void lock();

        void runBodyAndUnlock();
    }

    /** {@code sections} gives the section for a key. */
    record Job(Function<String, Section> sections, int tasks, String key, String mode) {
        static Job parse(String[] words) {
            boolean contended = !words[6].equals("own-keys");
            var sections = words[1].equals("shedlock")
                    ? ShedLockSections.of(words[2], words[3])
                    : RedissonSections.of(words[1], words[2], words[3], contended);
            return new Job(sections, Integer.parseInt(words[4]), words[5], words[6]);
        }
    }

    record Arrival(long afterNanos, String key) {
        static List<Arrival> parseAll(String[] words, String prefix) {
            var arrivals = new ArrayList<Arrival>();
            for (int i = 1; i < words.length; i += 2) {
                arrivals.add(new Arrival(Long.parseLong(words[i]) * 1000, prefix + ":" + words[i + 1]));
            }
            return arrivals;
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

    static final class Measurements {
        long locks;
        long bodies;
        final LongStream.Builder waits = LongStream.builder();

        /** Runs the section once, and counts its wait from {@code requested}. */
        Measurements call(Section section, Window window, long requested) {
            section.lock();
            long granted = System.nanoTime();
            section.runBodyAndUnlock();
            bodies++;
            addWait(window, requested, granted);
            return this;
        }

        void addWait(Window window, long requested, long granted) {
            if (granted < window.open) return;
            if (granted < window.close) locks++;
            waits.add((Math.min(granted, window.close) - requested) / 1000);
        }

        /** Waits for the tasks, and adds what they measured. */
        Measurements addAll(List<Future<Measurements>> tasks) throws Exception {
            for (var task : tasks) {
                var other = task.get();
                locks += other.locks;
                bodies += other.bodies;
                other.waits.build().forEach(waits);
            }
            return this;
        }
    }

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
        for (String line; (line = input.readLine()) != null; ) {
            var job = Job.parse(line.split(" "));
            boolean isOpenLoop = job.mode.equals("open-loop");
            List<Arrival> arrivals = isOpenLoop ? Arrival.parseAll(input.readLine().split(" "), job.key) : List.of();
            System.out.println("ready");
            var window = Window.parse(input.readLine().split(" "));

            var tasks = new ArrayList<Future<Measurements>>();
            if (isOpenLoop) {
                tasks.add(THREADS.submit(() -> runArrivals(job, arrivals, window)));
            } else {
                for (int task = 0; task < job.tasks; task++) {
                    var key = job.mode.equals("one-key") ? job.key : job.key + ":" + task;
                    tasks.add(THREADS.submit(() -> runTask(job, key, window)));
                }
            }
            sleepUntil(window.open);
            long cpu = SYSTEM.getProcessCpuTime();
            sleepUntil(window.close);
            cpu = SYSTEM.getProcessCpuTime() - cpu;

            var total = new Measurements().addAll(tasks);
            var waits = new StringBuilder();
            total.waits.build().forEach(wait -> waits.append(' ').append(wait));
            System.out.println("done " + total.locks + " " + total.bodies + " " + cpu / 1000 + waits);
        }
    }

    private static Measurements runTask(Job job, String key, Window window) {
        var section = job.sections.apply(key);
        var measurements = new Measurements();
        sleepUntil(window.start);
        for (long requested; (requested = System.nanoTime()) < window.close; ) {
            measurements.call(section, window, requested);
        }
        return measurements;
    }

    /** Gives each arrival to a thread of the pool, and returns when all have ended. */
    private static Measurements runArrivals(Job job, List<Arrival> arrivals, Window window) throws Exception {
        var places = new Semaphore(job.tasks);
        var requests = new ArrayList<Future<Measurements>>(arrivals.size());
        var measurements = new Measurements();
        for (var arrival : arrivals) {
            long planned = window.start + arrival.afterNanos;
            sleepUntil(planned);
            places.acquire();
            if (System.nanoTime() >= window.close) {
                measurements.addWait(window, planned, window.close);
                places.release();
                continue;
            }
            requests.add(THREADS.submit(() -> {
                try {
                    return new Measurements().call(job.sections.apply(arrival.key), window, planned);
                } finally {
                    places.release();
                }
            }));
        }
        sleepUntil(window.close);
        return measurements.addAll(requests);
    }

    private static void sleepUntil(long time) {
        for (long left; (left = time - System.nanoTime()) > 0; ) LockSupport.parkNanos(left);
    }
}
