/** A JVM host, which takes its own SIGSEGVs for null pointers, stack overflow and safepoints. */
public class Host {
    static native int call(String module, String function, double timeout);

    static int length(int[] array) { return array.length; }

    static int recurse(int depth) { return recurse(depth + 1) + 1; }

    static boolean ownFaults() {
        int caught = 0, sum = 0;
        int[] array = new int[1];
        for (int i = 0; i < 200_000; i++) {
            try {
                sum += length(i % 50_000 == 49_999 ? null : array);
            } catch (NullPointerException e) {
                caught++;
            }
        }
        try {
            recurse(sum);
        } catch (StackOverflowError e) {
            caught++;
        }
        System.gc();
        return caught == 5;
    }

    static boolean startsAProgram() {
        try {
            return new ProcessBuilder("true").start().waitFor() == 0;
        } catch (java.io.IOException | InterruptedException e) {
            return false;
        }
    }

    public static void main(String[] arguments) {
        System.load(arguments[0]);
        for (int i = 0; i < 4; i++) {
            new Thread(() -> {
                final int FAULT = 1, TIMEOUT = 2;
                boolean good = call(arguments[1], "spin", 0.5) == TIMEOUT;
                for (String name : new String[] {"store", "divide", "recurse"})
                    good = good && call(arguments[1], name, 600) == FAULT && ownFaults() && startsAProgram();
                System.out.println(good);
            }).start();
        }
    }
}
