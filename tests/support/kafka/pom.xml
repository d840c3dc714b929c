<!-- Only fetches the jars of a broker for the tests. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>calmon</groupId>
  <artifactId>test-broker</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>4.1.2</version>
    </dependency>
  </dependencies>
</project>
