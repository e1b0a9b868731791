import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import org.redisson.Redisson;
import org.redisson.api.RLock;
import org.redisson.config.Config;

/** A Java service with one Redisson lock. The protocol is described in ../peer.rs. */
public final class Peer {
    public static void main(String[] args) throws Exception {
        Config config = new Config().setLockWatchdogTimeout(Long.parseLong(args[2]));
        config.setThreads(2).setNettyThreads(2);
        if (args[3].equals("cluster")) {
            config.useClusterServers().addNodeAddress(args[0])
                    .setMasterConnectionMinimumIdleSize(1).setSlaveConnectionMinimumIdleSize(1);
        } else {
            config.useSingleServer().setAddress(args[0]).setConnectionMinimumIdleSize(1);
        }
        RLock lock = Redisson.create(config).getLock(args[1]);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] words = line.split(" ", 4);
            System.out.println(words[0] + " " + execute(lock, words));
        }
        System.exit(0);
    }

    private static boolean execute(RLock lock, String[] words) throws Exception {
        switch (words[1]) {
            case "lock" -> lock.lock();
            case "try" -> { return lock.tryLock(); }
            case "owned" -> { return lock.isHeldByCurrentThread(); }
            case "unlock" -> lock.unlock();
            case "count" -> count(lock, Integer.parseInt(words[2]), Path.of(words[3]));
            default -> throw new IllegalArgumentException(words[1]);
        }
        return true;
    }

    private static void count(RLock lock, int times, Path file) throws Exception {
        for (int i = 0; i < times; i++) {
            lock.lock();
            int seen = Integer.parseInt(Files.readString(file));
            Thread.sleep(1);
            Files.writeString(file, Integer.toString(seen + 1), StandardOpenOption.WRITE);
            lock.unlock();
        }
    }
}
