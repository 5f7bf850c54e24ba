package com.shop;

import java.math.BigDecimal;
import java.time.*;
import java.util.*;
import org.apache.kafka.clients.producer.*;

/** Arguments: the brokers, the value serializer's class, and the prefix of three topics. */
public class Orders {
    public record Line(String skuID, LocalDate shipsOn) {}

    public record Placed(
            String imageURL,
            String customerID,
            BigDecimal total,
            double ratio,
            Instant instant,
            Instant beforeEpoch,
            OffsetDateTime offset,
            ZonedDateTime zoned,
            Date legacy,
            LocalDateTime local,
            LocalDateTime wholeMinute,
            LocalTime slot,
            OffsetTime offsetSlot,
            Duration delay,
            Duration early,
            Duration none,
            List<Line> lines) {}

    public record Counted(int step) {}

    static final String KEYS = "org.apache.kafka.common.serialization.";
    static final long[] LONGS = {0, 7, 1042, -5, 16777216, 4294967296L, 1874213509876543210L};
    static final int[] INTEGERS = {0, 7, 1042, -5, 16777216, 1094861636};

    public static void main(String[] arguments) throws Exception {
        Instant at = Instant.parse("2025-03-04T09:30:00.123456Z");
        ZonedDateTime paris = at.atZone(ZoneId.of("Europe/Paris"));
        Placed placed = new Placed(
                "/a.png",
                "c-9",
                new BigDecimal("1234567890123456789.10"),
                Double.POSITIVE_INFINITY,
                at,
                Instant.parse("1969-12-31T23:59:58.250Z"),
                paris.toOffsetDateTime(),
                paris,
                Date.from(at),
                paris.toLocalDateTime(),
                LocalDateTime.of(2025, 3, 4, 9, 30),
                LocalTime.of(14, 15),
                OffsetTime.of(14, 15, 16, 0, ZoneOffset.ofHours(1)),
                Duration.ofMinutes(90),
                Duration.ofMillis(-5400250),
                Duration.ZERO,
                List.of(new Line("é-1", LocalDate.of(2025, 3, 11))));
        String prefix = arguments[2];
        try (Producer<Object, Object> producer = producer(arguments, "StringSerializer")) {
            producer.send(new ProducerRecord<>(prefix + ".placed", "o-1", placed)).get();
        }
        try (Producer<Object, Object> producer = producer(arguments, "LongSerializer")) {
            for (long key : LONGS) {
                countAndDelete(producer, prefix + ".long", key);
            }
        }
        try (Producer<Object, Object> producer = producer(arguments, "IntegerSerializer")) {
            for (int key : INTEGERS) {
                countAndDelete(producer, prefix + ".integer", key);
            }
        }
    }

    static void countAndDelete(Producer<Object, Object> producer, String topic, Object key)
            throws Exception {
        producer.send(new ProducerRecord<>(topic, key, new Counted(1))).get();
        producer.send(new ProducerRecord<>(topic, key, null)).get();
    }

    static Producer<Object, Object> producer(String[] arguments, String keys) {
        return new KafkaProducer<>(Map.<String, Object>of(
                "bootstrap.servers", arguments[0],
                "key.serializer", KEYS + keys,
                "value.serializer", arguments[1]));
    }
}
