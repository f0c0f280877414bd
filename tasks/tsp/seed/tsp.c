/* Simulated annealing over 2-opt moves, starting from a nearest-neighbour trip. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static const double START_HEAT = 0.3; /* In units of the first trip's mean leg. */
static const double END_HEAT = 0.05;
static const int MOVES_PER_CITY = 150;
static const int REACH = 30; /* The longest stretch that one move reverses. */

typedef struct {
    double x, y;
    int number;
} City;

static double distance(City a, City b) { return sqrt((a.x - b.x) * (a.x - b.x) + (a.y - b.y) * (a.y - b.y)); }

static double uniform(void) {
    static uint64_t state = 0x2545F4914F6CDD1D;
    state = state * 0x5851F42D4C957F2D + 1;
    return (double)(state >> 0x20) / 0x100000000;
}

static void swap(City *a, City *b) {
    City kept = *a;
    *a = *b;
    *b = kept;
}

/* Returns the mean leg. */
static double nearest_neighbour(City *trip, int n) {
    double length = 0;
    for (int i = 1; i < n; i++) {
        int best = i;
        for (int j = i + 1; j < n; j++)
            if (distance(trip[i - 1], trip[j]) < distance(trip[i - 1], trip[best])) best = j;
        swap(&trip[i], &trip[best]);
        length += distance(trip[i - 1], trip[i]);
    }
    return length / n;
}

static void anneal(City *trip, int n, double leg) {
    long moves = (long)MOVES_PER_CITY * n;
    double heat = START_HEAT * leg, cooling = pow(END_HEAT / START_HEAT, 1.0 / moves);
    for (long move = 0; move < moves; move++, heat *= cooling) {
        int i = 1 + (int)(uniform() * (n - 1)), j = i + 1 + (int)(uniform() * REACH);
        if (j >= n) continue;
        City before = trip[i - 1], after = trip[(j + 1) % n];
        double change = distance(before, trip[j]) + distance(trip[i], after) - distance(before, trip[i]) -
                        distance(trip[j], after);
        if (change < 0 || uniform() < exp(-change / heat))
            while (i < j) swap(&trip[i++], &trip[j--]);
    }
}

int main(void) {
    int n;
    if (scanf("%d", &n) != 1 || n < 1) return 1;
    City *trip = malloc(n * sizeof *trip);
    if (!trip) return 1;
    for (int i = 0; i < n; i++) {
        trip[i].number = i;
        if (scanf("%lf %lf", &trip[i].x, &trip[i].y) != 2) return 1;
    }
    anneal(trip, n, nearest_neighbour(trip, n));
    for (int i = 0; i < n; i++) printf("%d\n", trip[i].number);
    free(trip);
    return 0;
}
