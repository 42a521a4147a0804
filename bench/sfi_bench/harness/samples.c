// Made-up text, pictures and sound, with statistics near enough to real ones that codecs take
// their usual paths.
#include "kernel.h"

enum { WORDS = 8192, SLACK = 1024 };

static uint64_t state;

void restart_random(void) { state = 1993 + ((uint64_t)sample_seed << 32); }

static uint32_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value >> 32;
}

uint32_t next_random(void) { return mix(state += 0x9e3779b97f4a7c15); }

buffer new_buffer(size_t size) {
    buffer made = {calloc(size + SLACK, 1), size};
    CHECK(made.bytes);
    return made;
}

// Commoner words are shorter.
static const char *word(unsigned rank) {
    static const char *const onsets[] = {"t", "s", "", "r", "n", "th", "d", "l", "c", "m", "p", "st", "w", "b", "f", "gr"};
    static const char *const rimes[] = {"e", "a", "i", "o", "er", "in", "an", "es", "on", "at", "ed", "ou", "y", "ing", "al", "u"};
    static char words[WORDS][24];
    if (!words[rank][0])
        for (unsigned left = rank + 1, choice = mix(rank + 1); left; left /= 24, choice >>= 8)
            strcat(strcat(words[rank], onsets[choice % 16]), rimes[choice / 16 % 16]);
    return words[rank];
}

// Zipf's law: each octave of ranks is as likely as the next.
static unsigned zipf(uint32_t random) {
    unsigned octave = 1u << random % 13;
    return octave + (random >> 8) % octave - 1;
}

const char *sample_word(void) { return word(zipf(next_random())); }

buffer sample_text(size_t size) {
    buffer text = new_buffer(size);
    char *start = (char *)text.bytes, *end = start;
    for (unsigned rank = 0, capital = 1; end < start + size;) {
        uint32_t choice = next_random();
        // Half the time a word is followed by one of its two favourites, which makes phrases.
        rank = zipf(choice & 1 ? mix(rank * 2 + (choice >> 1 & 1) + WORDS) : next_random());
        char *first = end;
        end = stpcpy(end, word(rank));
        if (capital) *first -= 'a' - 'A';
        if ((choice >> 2) % 50 == 0) end += sprintf(end, " %u", choice >> 20);
        unsigned pause = (choice >> 8) % 64;
        end = stpcpy(end, pause == 0 ? ".\n" : pause < 4 ? ". " : pause < 9 ? ", " : " ");
        capital = pause < 4;
    }
    start[size] = 0;
    return text;
}

buffer sample_xml(size_t size) {
    buffer xml = new_buffer(size);
    char *start = (char *)xml.bytes, *end = stpcpy(start, "<?xml version=\"1.0\"?>\n<catalog>\n");
    for (int id = 0; end < start + size; id++) {
        end += sprintf(end, "  <item id=\"%d\" kind=\"%s\">\n    <title>", id, sample_word());
        for (int words = 2 + next_random() % 20; words--;) end += sprintf(end, "%s ", sample_word());
        end += sprintf(end, "&amp; more</title>\n    <price unit=\"cent\">%u</price>\n", next_random() % 9999);
        for (int tags = next_random() % 4; tags--;) end += sprintf(end, "    <tag name=\"%s\"/>\n", sample_word());
        end = stpcpy(end, "  </item>\n");
    }
    xml.size = stpcpy(end, "</catalog>\n") - start;
    return xml;
}

// Random values from 0 to 255 on a grid with cells of 2^shift, and slopes in between.
static int smooth_noise(int x, int y, int shift, int seed) {
    int cell = 1 << shift, sum = 0;
    for (int corner = 0; corner < 4; corner++) {
        int right = corner & 1, below = corner >> 1, dx = x & (cell - 1), dy = y & (cell - 1);
        uint64_t key = (uint64_t)(seed + 8 * sample_seed) << 40 | (uint64_t)((y >> shift) + below) << 20 | ((x >> shift) + right);
        sum += (mix(key) & 255) * (right ? dx : cell - dx) * (below ? dy : cell - dy);
    }
    return sum >> 2 * shift;
}

// Sharp-edged shapes that move one way over a textured ground that moves another, and some grain.
static unsigned char pixel(int x, int y, int channel, int frame) {
    int in_shape = smooth_noise(x + frame, y + 3 * frame, 5, 0) > 150;
    x += in_shape ? frame : 2 * frame, y += in_shape ? 3 * frame : 0;
    int colour = smooth_noise(x, y, 6, 1 + channel + 3 * in_shape), texture = smooth_noise(x, y, 2 + in_shape, 7);
    return colour / 2 + texture / 5 + 60 * in_shape + next_random() % 4;
}

// Channels 1 and 2 are the half-size planes of 4:2:0 video.
void sample_plane(unsigned char *plane, int width, int height, int stride, int channel, int frame) {
    int shift = channel > 0;
    for (int y = 0; y < height >> shift; y++)
        for (int x = 0; x < width >> shift; x++) plane[y * stride + x] = pixel(x << shift, y << shift, channel, frame);
}

buffer sample_rgb(int width, int height) {
    buffer image = new_buffer(3 * width * height);
    for (int at = 0; at < 3 * width * height; at++) image.bytes[at] = pixel(at / 3 % width, at / 3 / width, at % 3, 0);
    return image;
}

// Plucked strings, each a burst of noise that circles in a delay line and loses its treble.
float *sample_stereo(int frames) {
    float *sound = (float *)new_buffer(2 * frames * sizeof(float)).bytes;
    for (int start = 0; start < frames; start += 2000 + next_random() % 4000) {
        float line[512], left = next_random() % 100 / 100.f;
        int period = 60 + next_random() % 400;
        for (int i = 0; i < period; i++) line[i] = next_random() % 1000 / 2500.f - .2f;
        for (int i = 0; i < 24000 && start + i < frames; i++) {
            float value = line[i % period] = (line[i % period] + line[(i + 1) % period]) * .495f;
            sound[2 * (start + i)] += value * left, sound[2 * (start + i) + 1] += value * (1 - left);
        }
    }
    return sound;
}
